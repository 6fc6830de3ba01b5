# A Qwen3 of 0.4M weights on two replicas of two CPU devices each. See docs/maxtext.md.
base_config: base.yml
decoder_block: qwen3
use_qk_norm: true
logits_via_embedding: true
enable_dropout: false
vocab_size: 256
base_emb_dim: 128
base_mlp_dim: 256
base_num_decoder_layers: 2
base_num_query_heads: 2
base_num_kv_heads: 2
head_dim: 64
max_target_length: 64
per_device_batch_size: 4
learning_rate: 3.e-3
dtype: float32
attention: dot_product
remat_policy: none

enable_diloco: true
ici_diloco_parallelism: 2
diloco_sync_period: 15

# Nothing here looks for a cluster, or reports to a cloud.
hardware: cpu
skip_jax_distributed_system: true
enable_goodput_recording: false
monitor_goodput: false
enable_tensorboard: false
log_config: false
jax_cache_dir: ""
