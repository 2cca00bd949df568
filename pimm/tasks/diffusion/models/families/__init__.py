"""What is particular to each family of diffusers pipelines: one small file each, behind `base.PipelineFamily`."""
