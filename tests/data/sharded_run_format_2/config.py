from pkgutil import resolve_name

seed = 1
epoch = 2
batch_size = 4
num_worker = 0
device = 'cpu'
model = dict(type=resolve_name('tests.support.Net'))
data = dict(
    train=dict(type=resolve_name('tests.support.Points'), size=26, augment=True),
    val=dict(type=resolve_name('tests.support.Points'), size=5),
)
optimizer = dict(type='AdamW', lr=0.01)
gradient_accumulation_steps = 2
scheduler = dict(type='OneCycleLR', max_lr=0.05, total_steps=6)
clip_grad = 1.0
hooks = [
    dict(type='IterationTimer'),
    dict(type='InformationWriter'),
    dict(type='CheckpointSaver', keep_last=1),
    dict(type='ModelEMA'),
    dict(type='ClsEvaluator'),
    dict(type=resolve_name('tests.support.StopAt'), step=4),
    dict(type=resolve_name('tests.support.Meet')),
]
parallel = dict(strategy='fsdp2')
param_dicts = None
train = dict(type='DefaultTrainer')
test = dict(type='SemSegTester', verbose=True)
custom_imports = None
eval_epoch = None
max_iter = None
batch_size_val = None
batch_size_test = None
micro_batch_budget = None
prefetch_factor = None
mix_prob = 0
evaluate = True
test_only = False
weight = None
weight_ema = False
allow_pickle = False
checkpoint_activations = False
compile = False
enable_amp = False
amp_dtype = 'float16'
eval_amp = None
on_nonfinite = 'error'
skip_steps = None
sync_bn = False
find_unused_parameters = False
empty_cache = False
empty_cache_per_epoch = False
detect_anomaly = False
deterministic = False
matmul_precision = None
watchdog = dict()
dist_timeout = 1800
use_wandb = False
enable_wandb = False
wandb_project = 'pimm'
wandb_run_name = None
wandb_entity = None
wandb_group = None
wandb_job_type = None
wandb_tags = None
