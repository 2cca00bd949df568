"""Runs training commands later or elsewhere: on Slurm, or as a grid."""
