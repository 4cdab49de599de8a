//! Why the settings of TRL that have no counterpart are left out.

use crate::cli::import::recipe::Reasons;

pub(super) const LOST: &Reasons = &[
    (
        "packing packing_strategy eval_packing",
        "a step takes a number of rows, not of packed sequences, so it holds fewer tokens",
    ),
    (
        "eos_token",
        "a response ends at the model's end tokens, and the exported model also stops at the token that closes the template's turns",
    ),
    (
        "use_rslora use_dora lora_modules_to_save lora_target_parameters",
        "only plain LoRA is trained",
    ),
    ("sync_ref_model", "the reference stays fixed; a `blend` node moves it"),
    ("label_smoothing", "the term `prefer` has the key `smoothing`"),
    ("top_entropy_quantile", "the graph `forking_tokens` has this mask"),
    ("neftune_noise_alpha label_smoothing_factor", "there is no such regularizer"),
    ("callbacks benchmarks", "callbacks are for the Python package"),
    ("*.columns", "every column is read, by its usual name"),
    (
        "resume_from_checkpoint",
        "TRL's checkpoint holds a model for `--model`, and its optimizer is not read",
    ),
    ("push_to_hub", "nothing is uploaded unless you add `--push-to-hub OWNER/NAME`"),
];

pub(super) const UNNEEDED: &Reasons = &[
    (
        "torch_dtype dtype fp16 tf32 bf16_full_eval",
        "weights are f32, and `--precision` sets that of matrix products",
    ),
    (
        "attn_implementation use_liger* torch_compile* padding_free pad_* use_cache *num_proc dataloader_* *offloading precompute_ref_* per_device_eval_batch_size eval_accumulation_steps torch_empty_cache_steps",
        "it tunes the speed or the memory of PyTorch",
    ),
    (
        "gradient_checkpointing* deepspeed fsdp* ddp_* ds3_* average_tokens_across_devices",
        "the placement decides this, and changes no result",
    ),
    ("use_vllm vllm_*", "there is no second engine to sample with"),
    (
        "log_* logging_* num_completions_to_print disable_tqdm include_* run_name wandb_* project",
        "every step and response is logged; trackers read their own environment variables",
    ),
    ("hub_* push_to_hub_* overwrite_hub_revision", "it is about uploading"),
    (
        "overwrite_output_dir save_only_model save_safetensors",
        "a run folder is never overwritten, and a checkpoint holds all that resuming needs",
    ),
    (
        "do_train do_eval remove_unused_columns dataset_test_split dataset_train_split dataset_kwargs",
        "it steers TRL's script",
    ),
    ("data_seed dataset_mixture.seed", "`--seed` decides the order of the rows"),
    ("trust_remote_code", "a model's own code is never run"),
    ("disable_dropout", "there is no dropout"),
];
