#include "megatron/options.hpp"

namespace lockstep::megatron {

const Table& json_table() {
  constexpr std::string_view kByLayer = "weights and gradients travel a layer at a time, beside the passes";
  constexpr std::string_view kMasters = "master weights and moments are always fp32; remove it";
  // clang-format off
  static const Table table = {
    {"JSON: the top level", "", {
      {"train_batch_size N", sets("train.global_batch")},
      {"train_micro_batch_size_per_gpu N", sets("train.micro_batch")},
      {"gradient_accumulation_steps N", means("with one of the sizes and the ranks, gives the other")},
      {"gradient_clipping X", sets("optimizer.clip")},
      {"steps_per_print N", sets("run.deepspeed_log_every")},
      {"wall_clock_breakdown BOOL", sets("run.log_timers")},
      {"tensorboard.enabled BOOL, tensorboard.output_path DIR, tensorboard.job_name NAME",
       means("run.monitor_tensorboard_dir")},
      {"csv_monitor.enabled BOOL, csv_monitor.output_path DIR, csv_monitor.job_name NAME", means("run.monitor_csv_dir")},
      {"prescale_gradients BOOL, gradient_predivide_factor X, data_types.grad_accum_dtype TYPE, "
       "*communication_data_type TYPE, fp32_allreduce BOOL, sparse_gradients BOOL, disable_allgather BOOL",
       idle("gradients travel in the run's precision, and are summed and divided in fp32")},
      {"gradient_allreduce_op mean|sum", refused("the gradient is the mean over the batch; use mean", "mean")},
      {"managed_gradient_accumulation BOOL", refused("a step always takes a whole batch; remove it", "true")},
      {"activation_checkpointing.* VALUE", idle("only the flags switch recomputation on")},
      {"aio.block_size N", means("zero.io_block")},
      {"aio.queue_depth N, aio.intra_op_parallelism N, aio.thread_count N", means("zero.io_depth: the depth times the threads")},
      {"aio.* VALUE", idle("a request's blocks are submitted together, and pass through the host's memory")},
      {"zero_force_ds_cpu_optimizer BOOL", idle("every optimizer can be offloaded")},
      {"checkpoint.use_node_local_storage BOOL",
       refused("all ranks write one file; remove it, and give a --save that every node sees", "false")},
      {"zero_allow_untested_optimizer BOOL, dump_state BOOL, memory_breakdown BOOL, flops_profiler.* VALUE..., "
       "comms_logger.* VALUE..., timers.* VALUE, checkpoint.* VALUE, pipeline.* VALUE, compile.* VALUE..., "
       "log_level VALUE, disable_python_gc BOOL, graph_harvesting BOOL, dataloader_drop_last BOOL, vocabulary_size N, "
       "use_data_before_expert_parallelism BOOL, data_types.param_dtype TYPE, data_types.buffer_dtype TYPE, "
       "data_types.keep_in_fp32_modules VALUE...",
       idle("it concerns DeepSpeed's engine")},
      {"wandb.* VALUE, comet.* VALUE", idle("nothing is sent anywhere")},
      {"nebula.enabled BOOL", refused("checkpoints go to --save; switch it off", "false")},
      {"amp.enabled BOOL, torch_autocast.enabled BOOL", refused("use fp16.enabled or bf16.enabled", "false")},
      {"curriculum_learning.enabled BOOL, data_efficiency.enabled BOOL, progressive_layer_drop.enabled BOOL, "
       "compression_training.*.enabled BOOL, quantize_training.enabled BOOL, eigenvalue.enabled BOOL, "
       "elasticity.enabled BOOL, autotuning.enabled BOOL, hybrid_engine.enabled BOOL",
       refused("it changes what is trained; switch it off", "false")},
      {"amp.* VALUE, torch_autocast.* VALUE..., curriculum_learning.* VALUE..., data_efficiency.* VALUE..., "
       "progressive_layer_drop.* VALUE, compression_training.* VALUE..., quantize_training.* VALUE..., "
       "eigenvalue.* VALUE, elasticity.* VALUE..., autotuning.* VALUE..., hybrid_engine.* VALUE, "
       "nebula.* VALUE",
       idle("that feature is off")},
      {"sparse_attention.* VALUE...", refused("attention is dense; remove the block")},
      {"_* VALUE..., *._* VALUE..., //* VALUE..., *comment* VALUE...", idle("it is a comment")},
    }},
    {"JSON: precision", "", {
      {"fp16.enabled BOOL, bf16.enabled BOOL, bfloat16.enabled BOOL", means("train.precision")},
      {"fp16.loss_scale X", sets("train.loss_scale")},
      {"fp16.initial_scale_power N", means("train.initial_loss_scale is 2 to this power")},
      {"fp16.min_loss_scale X", sets("train.min_loss_scale")},
      {"fp16.loss_scale_window N", sets("train.loss_scale_window")},
      {"fp16.hysteresis N", sets("train.hysteresis")},
      {"fp16.consecutive_hysteresis BOOL", sets("train.consecutive_hysteresis")},
      {"fp16.auto_cast BOOL, bf*16.immediate_grad_update BOOL", idle("it concerns DeepSpeed's engine")},
      {"bf*16.check_grad_overflow BOOL", idle("a step whose gradient is not finite is always skipped")},
      {"fp16.fp16_master_weights_and_grads BOOL, bf*16.bf16_master_weights_and_grads BOOL, "
       "bf*16.bf16_optimizer_states BOOL", refused(kMasters, "false")},
    }},
    {"JSON: optimizer", "optimizer.", {
      {"type NAME", sets("optimizer.type",
       "Adam=adamw AdamW=adamw FusedAdam=adamw SGD=sgd Adagrad=adagrad Lion=lion Lamb=lamb OneBitAdam=onebit-adam",
       "Adam, AdamW, FusedAdam, SGD, Adagrad, Lion, Lamb or OneBitAdam")},
      {"params.lr X", sets("optimizer.lr")},
      {"params.betas X...", means("optimizer.beta1 and optimizer.beta2")},
      {"params.eps X", sets("optimizer.epsilon")},
      {"params.weight_decay X", sets("optimizer.weight_decay")},
      {"params.adam_w_mode BOOL", means("if false, Adam is optimizer.type = adam, with coupled decay")},
      {"params.bias_correction BOOL", means("if false, optimizer.bias_correction = none; Lamb's is lr otherwise")},
      {"params.momentum X", means("optimizer.momentum, for SGD; by default 0, unless --optimizer asks for it too")},
      {"params.nesterov BOOL", means("optimizer.nesterov, for SGD")},
      {"params.min_coeff X, params.max_coeff X",
       means("optimizer.min_trust and optimizer.max_trust, for Lamb; by default 0.01 and 10")},
      {"params.dampening X, params.lr_decay X, params.initial_accumulator_value X",
       refused("SGD and Adagrad have PyTorch's default for it; remove it", "0 0.0")},
      {"params.maximize BOOL", refused("the loss is minimised; remove it", "false")},
      {"params.amsgrad BOOL", refused("there is no AMSGrad; remove it", "false")},
      {"params.max_grad_norm X", refused("DeepSpeed rejects it too; use gradient_clipping")},
      {"params.torch_adam BOOL, params.fused BOOL, params.foreach BOOL, legacy_fusion BOOL",
       idle("an optimizer is the same on every device")},
      {"params.freeze_step N", means("optimizer.freeze_step, for OneBitAdam; by default 100000")},
      {"params.eps_inside_sqrt BOOL", refused("epsilon is added to the root; remove it", "false")},
      {"params.cuda_aware BOOL, params.comm_backend_name NAME", idle("the job chooses how signs travel")},
    }},
    {"JSON: scheduler", "scheduler.", {
      {"type NAME", sets("optimizer.schedule",
       "WarmupLR=constant WarmupDecayLR=linear WarmupCosineLR=cosine",
       "WarmupLR, WarmupDecayLR or WarmupCosineLR")},
      {"params.warmup_min_lr X, params.warmup_max_lr X, params.warmup_min_ratio X, params.cos_min_ratio X, "
       "params.warmup_num_steps N, params.warmup_type log|linear, params.total_num_steps N",
       means("that schedule's rates and lengths")},
      {"params.last_batch_iteration N", refused("a run's checkpoint knows its place; remove it", "-1")},
      {"params.cycle_* VALUE, params.decay_* X, params.lr_range_test_* VALUE",
       refused("it belongs to a schedule that is not built in; use one of the three above")},
    }},
    {"JSON: zero_optimization", "zero_optimization.", {
      {"stage N", sets("zero.stage")},
      {"reduce_bucket_size N", means("zero.reduce_bucket")},
      {"allgather_bucket_size N", means("zero.gather_bucket")},
      {"*prefetch_bucket_size N", means("zero.prefetch_depth: the layers that it holds, and at least one unless it is 0")},
      {"overlap_comm BOOL", means("zero.reduce_depth = 1, or 0 if false")},
      {"allgather_partitions BOOL, reduce_scatter BOOL, contiguous_gradients BOOL, round_robin_gradients BOOL, "
       "sub_group_size N, use_multi_rank_bucket_allreduce BOOL, *_persistence_threshold N, "
       "*max_live_parameters N, *max_reuse_distance N, *module_granularity_threshold N, "
       "*use_all_reduce_for_fetch_params BOOL, *allgather_sequential BOOL, zero_hpz_partition_size N, mics_* VALUE",
       idle(kByLayer)},
      {"*gather_16bit_weights_on_model_save BOOL, stage3_gather_fp16_weights_on_model_save BOOL, "
       "elastic_checkpoint BOOL, load_from_fp32_weights BOOL, pipeline_loading_checkpoint BOOL",
       idle("a checkpoint always has whole fp32 tensors")},
      {"ignore_unused_parameters BOOL, legacy_stage1 BOOL, memory_efficient_linear BOOL, override_module_apply BOOL, "
       "parameter_alignment BOOL, log_trace_cache_warnings BOOL, enable_sanity_checks BOOL, leaf_module.* VALUE...",
       idle("it concerns DeepSpeed's engine")},
      {"offload_optimizer.device none|cpu|nvme", sets("zero.offload")},
      {"offload_param.device none|cpu|nvme", sets("zero.offload_weights")},
      {"cpu_offload BOOL, cpu_offload_param BOOL, cpu_offload_params BOOL", means("the old forms of those two, for cpu")},
      {"offload_*.nvme_path DIR", means("zero.offload_path; the optimizer's if they differ")},
      {"offload_optimizer.buffer_count N", means("zero.offload_buffers")},
      {"offload_*.pin_memory BOOL, cpu_offload_use_pin_memory BOOL, offload_optimizer.pipeline_read BOOL, "
       "offload_optimizer.pipeline_write BOOL, offload_optimizer.fast_init BOOL",
       idle("offloaded state is always pinned, read ahead and written behind")},
      {"offload_param.buffer_count N, offload_param.buffer_size N", idle(kByLayer)},
      {"offload_param.max_in_cpu N, offload_optimizer.ratio X", idle("each kind of state is offloaded whole")},
      {"zero_quantized_* BOOL", refused("messages are not quantised; switch it off", "false")},
      {"zenflow.* VALUE", refused("every update is whole and on time; remove the block")},
    }},
  };
  // clang-format on
  return table;
}

}  // namespace lockstep::megatron
