#include "megatron/options.hpp"

namespace lockstep::megatron {

const Table& flag_table() {
  constexpr std::string_view kOneModel = "only Megatron's GPT and Llama are built in; remove it";
  // clang-format off
  static const Table table = {
    {"Flags: the model", "", {
      {"--num-layers N, --encoder-num-layers N", sets("model.layers")},
      {"--hidden-size N", sets("model.hidden")},
      {"--num-attention-heads N", sets("model.heads")},
      {"--num-key-value-heads N", sets("model.kv_heads")},
      {"--kv-channels N", sets("model.head_size")},
      {"--ffn-hidden-size N", sets("model.ffn_hidden", "",
       "by default 4h, or with --swiglu 8h/3 rounded down to a multiple of 64")},
      {"--seq-length N, --encoder-seq-length N", sets("model.sequence")},
      {"--max-position-embeddings N", sets("model.max_positions")},
      {"--make-vocab-size-divisible-by N", means("pads the tokenizer's size to give model.vocabulary; by default 128")},
      {"--normalization layernorm|rmsnorm", sets("model.norm", "layernorm=layer rmsnorm=rms")},
      {"--layernorm-epsilon X", sets("model.norm_epsilon")},
      {"--swiglu", sets("model.activation", "swiglu")},
      {"--squared-relu", sets("model.activation", "squared-relu")},
      {"--openai-gelu", sets("model.activation", "gelu-tanh")},
      {"--no-bias-gelu-fusion", means("the exact GELU, unless another flag names the activation")},
      {"--disable-bias-linear", sets("model.biases", "none", "and the exact GELU, as above")},
      {"--onnx-safe BOOL", means("the exact GELU, unless --openai-gelu is given")},
      {"--use-rotary-position-embeddings", sets("model.positions", "rotary")},
      {"--rotary-position-embeddings-theta X, --rotary-percent X",
       means("model.rotary_theta and model.rotary_share, if positions are rotary")},
      {"--no-position-embedding", means("needs --use-rotary-position-embeddings, which drops the table")},
      {"--untie-embeddings-and-output-weights", sets("model.tied", "false")},
      {"--hidden-dropout X", sets("model.dropout", "", "by default 0.1")},
      {"--attention-dropout X", sets("model.attention_dropout", "", "by default 0.1")},
      {"--init-method-std X", sets("model.init_std")},
      {"--init-method-xavier-uniform", refused("weights start from a normal law; use --init-method-std")},
      {"--apply-layernorm-1p, --apply-residual-connection-post-layernorm, --decoder-num-layers N, "
       "--decoder-seq-length N, --retro-add-retriever, --num-experts-switch N", refused(kOneModel)},
      {"--num-experts N...", means("model.experts, if above 1; the same for all layers that have any")},
      {"--topk N", means("model.experts_per_token; by default 1")},
      {"--expert-interval N", means("model.expert_layers; by default every second layer")},
      {"--moe-loss-coeff X", means("train.balance_loss, once multiplied by the layers with experts over --topk; by default 0.1")},
      {"--mlp-type TYPE", means("only standard, if there are experts")},
      {"--moe-expert-parallel-size N", means("parallel.expert")},
      {"--disable-moe-token-dropping, --disable-moe-top2-2nd-expert-sampling", means("always so")},
      {"--moe-train-capacity-factor X, --moe-eval-capacity-factor X, --moe-min-capacity N",
       idle("experts have no capacity, and drop no token")},
      {"--moe-* X, --disable-moe-*", means("any other is refused, if there are experts")},
      {"--create-moe-param-group, --use-tutel, --enable-expert-tensor-parallelism",
       idle("experts are always sharded, grouped and divided among the tensor ranks")},
    }},
    {"Flags: data", "", {
      {"--data-path PREFIX...", sets("data.path", "", "one prefix, or pairs of weight and prefix")},
      {"--train-data-path PREFIX...", sets("data.train_path")},
      {"--valid-data-path PREFIX...", sets("data.valid_path")},
      {"--test-data-path PREFIX...", sets("data.test_path")},
      {"--split SHARES", means("data.split, from the first three; by default 969,30,1")},
      {"--tokenizer-type GPT2BPETokenizer|HFTokenizer|NullTokenizer|SentencePieceTokenizer|"
       "GPTSentencePieceTokenizer|Llama2Tokenizer|BertWordPieceLowerCase|BertWordPieceCase, --vocab-file FILE, "
       "--merge-file FILE, --tokenizer-model PATH, --vocab-size N",
       means("data.tokenizer, the vocabulary and the end of a document; BERT's types are refused")},
      {"--eod-mask-loss", sets("data.mask_eod_loss", "true")},
      {"--reset-position-ids", sets("data.reset_positions", "true")},
      {"--reset-attention-mask", sets("data.reset_attention", "true")},
      {"--data-impl mmap|infer, --mmap-warmup, --num-workers N, --repeated-dataloader, --return-data-index, "
       "--no-data-sharding", idle("each rank reads its samples from the mapped files")},
      {"--data-cache-path DIR", idle("the order of samples is built in memory")},
      {"--trust-remote-code", idle("a tokenizer's files are only read")},
      {"--dataloader-type single|cyclic", refused("cyclic shuffles with PyTorch's generator; use single", "single")},
      {"--vocab-extra-ids N", refused("the ids are T5's; remove it", "0")},
      {"--train-data-exact-num-epochs N, --train-*idx-path FILE, --train-desc-path FILE, "
       "--aml-data-download-path DIR", refused("the samples follow from --data-path and --seed alone; remove it")},
      {"--data-efficiency-curriculum-learning, --random-ltd", refused("every sample is used whole; remove it")},
    }},
    {"Flags: training", "", {
      {"--micro-batch-size N", sets("train.micro_batch")},
      {"--global-batch-size N", sets("train.global_batch", "", "by default a micro-batch for each rank")},
      {"--rampup-batch-size N...", means("the first batch, the increment, and the samples that the ramp takes")},
      {"--train-iters N", sets("train.steps")},
      {"--train-samples N", means("train.samples: the length of the run, in place of --train-iters")},
      {"--train-tokens N", sets("train.tokens")},
      {"--seed N", sets("train.seed")},
      {"--eval-interval N", sets("train.eval_every")},
      {"--eval-iters N", means("train.eval_batches, by default 100; 0 turns validation and test off")},
      {"--checkpoint-activations", sets("train.recompute", "full")},
      {"--recompute-granularity full|selective", means("full sets train.recompute; selective is always on")},
      {"--recompute-activations", idle("attention's core is always recomputed")},
      {"--checkpoint-num-layers N, --recompute-method uniform|block, --recompute-num-layers N, "
       "--deepspeed-activation-checkpointing, --partition-activations, --contigious-checkpointing, "
       "--checkpoint-in-cpu, --distribute-saved-activations, --distribute-checkpointed-activations",
       idle("recomputation keeps each layer's input where it is")},
      {"--skip-train, --inference, --ds-inference", refused("this command trains; use lockstep eval or generate")},
      {"--kd, --mos, --load-teacher DIR", refused("there is no distillation; remove it")},
      {"--kd-* X, --*-teacher N...", idle("there is no distillation")},
      {"--batch-size N", refused("upstream renamed it; use --micro-batch-size")},
    }},
    {"Flags: the optimizer and its schedule", "", {
      {"--optimizer adam|sgd", means("optimizer.type: sgd, or adamw unless the JSON names another Adam")},
      {"--sgd-momentum X", means("optimizer.momentum, for sgd")},
      {"--adam-beta1 X", sets("optimizer.beta1")},
      {"--adam-beta2 X", sets("optimizer.beta2")},
      {"--adam-eps X", sets("optimizer.epsilon")},
      {"--weight-decay X, --start-weight-decay X, --end-weight-decay X", sets("optimizer.weight_decay")},
      {"--weight-decay-incr-style constant|linear|cosine", refused("weight decay is constant; remove it", "constant")},
      {"--clip-grad X", sets("optimizer.clip", "", "with --deepspeed it must agree with gradient_clipping")},
      {"--lr X", sets("optimizer.lr")},
      {"--min-lr X", sets("optimizer.min_lr")},
      {"--lr-decay-style constant|linear|cosine|inverse-square-root", sets("optimizer.schedule", "", "by default linear")},
      {"--lr-decay-iters N, --lr-decay-samples N, --lr-decay-tokens N",
       means("the end of the decay; by default the end of the run")},
      {"--lr-warmup-iters N, --lr-warmup-samples N, --lr-warmup-tokens N, --lr-warmup-fraction X",
       means("the length of the warm-up; the fraction is of the decay")},
      {"--cpu-optimizer, --cpu_torch_adam, --ds_fused_adam", idle("an optimizer is the same on every device")},
      {"--warmup N", refused("upstream renamed it; use --lr-warmup-fraction")},
    }},
    {"Flags: precision", "", {
      {"--fp16", sets("train.precision", "fp16")},
      {"--bf16", sets("train.precision", "bf16")},
      {"--loss-scale X, --initial-loss-scale X, --min-loss-scale X, --loss-scale-window N, --hysteresis N",
       means("train.loss_scale and the keys after it, starting from 2^32; with --deepspeed, only the JSON counts")},
      {"--no-query-key-layer-scaling, --attention-softmax-in-fp32, --accumulate-allreduce-grads-in-fp32, "
       "--fp16-lm-cross-entropy", idle("softmax, the loss and the sums of gradients are always in fp32")},
      {"--fp32-residual-connection, --embedding-weights-in-fp32",
       refused("a run has one precision for all layers; remove it, or train in bf16 or fp32")},
      {"--fp8-e4m3, --fp8-hybrid", refused("there is no fp8; use --bf16")},
      {"--fp8-* VALUE, --no-fp8-wgrad", idle("there is no fp8")},
    }},
    {"Flags: ranks and devices", "", {
      {"--deepspeed, --deepspeed_config FILE", means("together, read the JSON below")},
      {"--zero-stage N", sets("zero.stage", "", "by default 0")},
      {"--use-distributed-optimizer", means("zero.stage = 1, unless a stage is given")},
      {"--tensor-model-parallel-size N", sets("parallel.tensor", "", "it must divide the ranks")},
      {"--pipeline-model-parallel-size N", sets("parallel.pipeline", "", "it must divide the ranks")},
      {"--ds-sequence-parallel-size N", refused("samples are not split; use 1", "1")},
      {"--model-parallel-size N", refused("upstream renamed it; use --tensor-model-parallel-size")},
      {"--distributed-backend nccl|gloo|ccl|hccl", means("nccl, the default, asks for GPUs; the others for CPUs")},
      {"--distributed-timeout-minutes N", means("run.hang_timeout")},
      {"--deepspeed_mpi, --local_rank N, --local-rank N, --lazy-mpu-init BOOL", idle("the ranks are always MPI's")},
      {"--DDP-impl local|torch|FSDP, --no-contiguous-buffers-in-local-ddp, --zero-reduce-scatter, "
       "--zero-contigious-gradients, --zero-*-bucket-size N", idle("weights and gradients travel a layer at a time")},
      {"--no-pipeline-parallel, --num-layers-per-virtual-pipeline-stage N, --pipeline-model-parallel-split-rank N, "
       "--overlap-p2p-communication, --no-scatter-gather-tensors-in-pipeline, --use-ring-exchange-p2p, "
       "--standalone-embedding-stage, --enable-zbh1-*", idle("stages are balanced by cost, and alternate one forward and one backward pass")},
      {"--sequence-parallel", means("tensor-parallel ranks divide norms and residuals by tokens, as they also do without it")},
      {"--no-async-tensor-model-parallel-allreduce", idle("messages always travel beside the products")},
      {"--force-ds-sequence-parallel, "
       "--scattered-embeddings, --ds-sequence-parallel-fpdt, --ds-sequence-parallel-fpdt-offloading, "
       "--ds-sequence-parallel-fpdt-chunk-size N", idle("attention sees whole samples")},
      {"--remote-device none|cpu|nvme, --use-pin-memory", idle("weights are made where the JSON's offload_param keeps them")},
      {"--use-cpu-initialization, --no-initialization, "
       "--data-parallel-random-init", idle("each rank makes its own shard of the first weights")},
      {"--use-flash-attn*, --no-masked-softmax-fusion, --no-bias-dropout-fusion, --no-gradient-accumulation-fusion, "
       "--no-persist-layer-norm, --disable-mem-efficient-ln, --transformer-impl local|transformer_engine",
       idle("the kernels are Lockstep's own")},
      {"--empty-unused-memory-level N, --split-transformers, --memory-centric-tiled-linear, --tile-factor N",
       idle("all memory is planned before the first step")},
    }},
    {"Flags: checkpoints and stops", "", {
      {"--save DIR", sets("run.dir", "", "a run that is there resumes")},
      {"--save-interval N", sets("run.save_every", "", "and these checkpoints are never deleted")},
      {"--load DIR, --load-tag TAG", means("where to start while --save has no checkpoint; the tag is global_stepN")},
      {"--finetune", means("take only the weights from --load, as model.from")},
      {"--exit-on-missing-checkpoint", means("a --load without a checkpoint is an error even if it is --save")},
      {"--override-opt_param-scheduler, --override-lr-scheduler, --use-checkpoint-opt_param-scheduler, "
       "--use-checkpoint-lr-scheduler", means("on resuming, the flags' schedule stands, or the checkpoint's")},
      {"--no-load-optim", means("implied by --finetune, and refused without it unless --deepspeed ignores it")},
      {"--no-save-optim, --no-save-rng, --no-load-rng, --universal-checkpoint",
       idle("a checkpoint is whole, fits any layout, and needs no generator's state")},
      {"--no-load-lr-state, --reset-iteration", refused("a run resumes whole; use --finetune to start anew")},
      {"--use-checkpoint-args", refused("flags describe the run; use lockstep train with its input.ini")},
      {"--exit-interval N", sets("run.stop_every")},
      {"--exit-duration-in-mins N", means("run.walltime: the run pauses just before, not just after")},
      {"--exit-signal-handler", idle("SIGTERM always saves and pauses")},
      {"--kill-switch-file FILE, --kill-switch-path FILE", sets("run.stop_file")},
      {"--adlr-autoresume, --adlr-autoresume-interval N",
       idle("a signal, or a file STOP in the run directory, stops the run")},
    }},
    {"Flags: logs", "", {
      {"--print-input", means("print the equal parameter file, and do not train")},
      {"--log-interval N", sets("run.log_every")},
      {"--tensorboard-dir DIR", sets("run.tensorboard_dir")},
      {"--tensorboard-log-interval N", sets("run.tensorboard_every")},
      {"--tensorboard-queue-size N, --log-*-to-tensorboard, --no-log-*-to-tensorboard, --log-params-norm, "
       "--log-num-zeros-in-grad", idle("the same series are always written")},
      {"--timing-log-level N, --timing-log-option max|minmax|all, --no-barrier-with-level-1-timing, --profile KIND, "
       "--profile_steps STEPS, --profile-ranks N..., --profile-backward, --synchronize-each-layer",
       idle("the closing table and summary.json have the time of each phase")},
      {"--wandb-* TEXT", idle("nothing is sent anywhere; wandb can import the TensorBoard files")},
    }},
  };
  // clang-format on
  return table;
}

}  // namespace lockstep::megatron
