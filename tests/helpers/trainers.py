"""Tiny Hugging Face trainers of each task, and the jobs that tests run on them through preloaded.py."""

import contextlib
import io
import os
import random
import time
import warnings
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}

import datasets
import numpy as np
import tokenizers
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import (
    BertConfig,
    BertForMaskedLM,
    BertForSequenceClassification,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer
from workers import rank

from abreast.data import balancing
from abreast.integrations import versions
from abreast.integrations.transformers import prepare
from abreast.plan import Speeds

datasets.disable_progress_bars()
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)
# The first use after a fork rebuilds torch's thread pool without a lock, and autograd's threads would race for it.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))

WORDS = ["[PAD]", "[EOS]", "[MASK]", "[UNK]", *(f"w{number}" for number in range(28))]
TOKENS = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
DEFAULTS = {
    "output_dir": "out",
    "per_device_train_batch_size": 3,
    "per_device_eval_batch_size": 4,
    "gradient_accumulation_steps": 4,
    "num_train_epochs": 2,
    "optim": "sgd",
    "learning_rate": 0.1,
    "logging_steps": 2,
    "eval_strategy": "epoch",
    "save_strategy": "no",
    "include_num_input_tokens_seen": "non_padding",
    "dataloader_pin_memory": False,
    "disable_tqdm": True,
    "bf16": False,
}
TIMES = ("runtime", "per_second", "preparation_time")


def tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(WORDS, range(32), strict=True)), "[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "[PAD]", "eos_token": "[EOS]", "mask_token": "[MASK]", "unk_token": "[UNK]"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def rows(task, count, seed):
    draw = random.Random(seed)

    def ids():
        return [draw.randrange(4, 32) for _ in range(draw.randrange(2, 14))]

    def text():
        return "".join(f" {WORDS[number]}" for number in ids())

    make = {
        "classification": lambda: {"input_ids": ids(), "label": draw.randrange(3)},
        "summarisation": lambda: {"input_ids": ids(), "labels": ids()},
        "sft": lambda: {"text": text()},
        "dpo": lambda: {"prompt": text(), "chosen": text(), "rejected": text()},
    }.get(task, lambda: {"input_ids": ids()})
    return datasets.Dataset.from_list([make() for _ in range(count)])


def model_for(task, dropout):
    if task in ("classification", "masked"):
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        config = BertConfig(vocab_size=32, num_labels=3, initializer_range=0.3, **sizes, **rates, **TOKENS)
        return (BertForMaskedLM if task == "masked" else BertForSequenceClassification)(config)
    if task == "summarisation":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        config = T5Config(vocab_size=32, dropout_rate=dropout, decoder_start_token_id=0, **sizes)
        return T5ForConditionalGeneration(config)
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    return GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=64, n_embd=16, n_layer=1, n_head=2, **rates, **TOKENS))


def summed(prediction):
    """A metric that changes if any row is missing, repeated or moved."""
    values = prediction.predictions[0] if isinstance(prediction.predictions, tuple) else prediction.predictions
    by_row = np.where(values == -100, 0, values).reshape(len(values), -1).astype(float)
    return {"rows": len(values), "sum": np.abs(by_row).sum(1) @ np.arange(1, len(values) + 1)}


def build(task, *, dropout=0.0, seed_model=True, shift=0, variant=None, **changes):
    """41 training rows make 4 batches an epoch, whose last has two micro-batches, the second of them short."""
    if seed_model:
        transformers.set_seed(0)
    else:
        torch.manual_seed(rank() + shift)
    words, arguments = tokenizer(), DEFAULTS | changes
    parts = {"model": model_for(task, dropout), "processing_class": words}
    parts |= {"train_dataset": rows(task, 41, 0), "eval_dataset": rows(task, 14, 1)}
    kind, settings = Trainer, TrainingArguments
    if task == "classification":
        parts["compute_metrics"] = summed
    elif task in ("causal", "masked"):
        parts["data_collator"] = DataCollatorForLanguageModeling(words, mlm=task == "masked", mlm_probability=0.4)
    elif task == "summarisation":
        kind, settings = Seq2SeqTrainer, Seq2SeqTrainingArguments
        arguments |= {"predict_with_generate": True, "generation_max_length": 5}
        parts |= {"data_collator": DataCollatorForSeq2Seq(words, parts["model"]), "compute_metrics": summed}
    else:
        kind, settings = (SFTTrainer, SFTConfig) if task == "sft" else (DPOTrainer, DPOConfig)
        arguments |= {} if task == "sft" else {"disable_dropout": False}
        parts["peft_config"] = LoraConfig(r=2, lora_dropout=dropout, target_modules=["c_attn"], fan_in_fan_out=True)
    if variant is not None:
        kind = globals()[variant](parts) or kind
    return kind(args=settings(**arguments), **parts)


# Variants change the trainer's parts, and may return another class.


def loss_function(parts):
    def loss(outputs, labels, num_items_in_batch):
        return torch.nn.functional.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch

    parts["compute_loss_func"] = loss


def mean_loss(parts):
    """BERT takes `num_items_in_batch` and ignores it, so the trainer otherwise adds up the micro-batches' means."""
    parts["model"].accepts_loss_kwargs = False
    parts["model"].unused = torch.nn.Linear(2, 2)


def own_loss(_parts):
    class Weighted(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels, outputs = inputs.pop("labels"), model(**inputs)
            loss = torch.nn.functional.cross_entropy(outputs.logits, labels, torch.tensor([1.0, 2.0, 3.0]))
            self.log({"largest": self.accelerator.gather(outputs.logits).max().item()})
            return (loss, outputs) if return_outputs else loss

    return Weighted


def collecting(_parts):
    class Collecting(Trainer):
        """It keeps parts of the loss until it logs, as many subclasses do."""

        def __init__(self, **parts):
            super().__init__(**parts)
            self.parts, self.calls = defaultdict(list), 0

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            self.calls += 1
            self.parts[f"part {inputs['labels'][0]}"].append(outputs.loss.detach())
            if model.training and self.accelerator.sync_gradients:
                self.parts["last"].append(outputs.loss.detach())
            return (outputs.loss, outputs) if return_outputs else outputs.loss

        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = super().training_step(model, inputs, num_items_in_batch)
            self.seen = model.classifier.bias.grad is not None
            return loss

        def log(self, logs, start_time=None):
            logs |= {name: sum(at * one.item() for at, one in enumerate(kept, 1)) for name, kept in self.parts.items()}
            self.parts.clear()
            super().log(logs, start_time)

        def get_eval_dataloader(self, eval_dataset=None):
            loader = torch.utils.data.DataLoader(self.eval_dataset, 7, collate_fn=self.data_collator)
            return self.accelerator.prepare(loader)

    return Collecting


def writing_on_every_rank(_parts):
    class Writing(Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            time.sleep(0.2 * self.is_world_process_zero())  # The others get ahead.
            self.model.save_pretrained(output_dir)
            Path(output_dir, f"saved-{rank()}").touch()

        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            (folder / f"after-{rank()}").write_text(str((folder / "trainer_state.json").exists()))

    return Writing


def more_than_adapters(parts):
    """A layer norm is trained too, and a buffer changes."""
    config = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    body = parts["model"].transformer
    body.ln_f = torch.nn.Sequential(body.ln_f, torch.nn.Flatten(0, 1), torch.nn.BatchNorm1d(16))
    body.ln_f.register_forward_hook(lambda _, inputs, output: output.view_as(inputs[0]))
    parts["model"] = get_peft_model(parts["model"], config)
    body.ln_f[0].requires_grad_(True)


def two_backward_passes(_parts):
    class Twice(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            if inputs["labels"][0] == 0:
                return torch.zeros(())
            return sum(Trainer.training_step(self, model, inputs, num_items_in_batch) for _ in range(2))

    return Twice


def plain_backward(_parts):
    class Plain(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            (loss := self.compute_loss(model, inputs)).backward()
            return loss.detach()

    return Plain


def loss_scaler(_parts):
    """accelerate makes one only on a GPU. Its first scale overflows."""

    class Scaled(Trainer):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            self.accelerator.native_amp = True
            self.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, backoff_factor=2.0**-12)

    return Scaled


def own_loader(_parts):
    class Sampled(Trainer):
        def get_train_dataloader(self):
            sampler = torch.utils.data.WeightedRandomSampler(torch.arange(1.0, 42.0), 30)
            return torch.utils.data.DataLoader(self.train_dataset, 3, sampler=sampler, collate_fn=self.data_collator)

    return Sampled


def streams(parts):
    parts["train_dataset"] = parts["train_dataset"].to_iterable_dataset(3).shuffle(seed=1, buffer_size=8)
    parts["eval_dataset"] = parts["eval_dataset"].to_iterable_dataset()


def initialised_late(parts):
    del parts["model"]
    parts["model_init"] = lambda: model_for("classification", 0.0)


def reference_model(parts):
    del parts["peft_config"]
    parts["ref_model"] = model_for("dpo", 0.0)


def seeded_collator(parts):
    parts["data_collator"].seed = 7


def several_sets_of_tokens(parts):
    parts["eval_dataset"] = {"long": parts["eval_dataset"], "short": rows("causal", 2, 2)}
    parts |= {"compute_metrics": summed, "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}


def metrics_by_batch(parts):
    seen = []

    def metrics(prediction, compute_result):
        seen.append((len(prediction.losses), prediction.inputs["input_ids"].sum().item() * len(seen)))
        if compute_result:
            total, seen[:] = np.sum(seen, 0), []
            return {"rows": total[0], "inputs": total[1]}
        return None

    parts["compute_metrics"] = metrics


def early_stopping(parts):
    parts["callbacks"] = [EarlyStoppingCallback(3, early_stopping_threshold=100.0)]


def unseeded_split(parts):
    parts["train_dataset"] = parts["train_dataset"].shuffle(seed=rank())


def split_sampler(_parts):
    class Split(Trainer):
        def _get_train_sampler(self, train_dataset=None):
            return torch.utils.data.DistributedSampler(train_dataset, 2, rank())

    return Split


def own_batches(_parts):
    return type("Counting", (Trainer,), {"get_batch_samples": lambda *_: None})


class On(TrainerCallback):
    """At one step and event, and on some ranks: sets flags of the control, or calls a function."""

    def __init__(self, event, step, action, ranks=None):
        def handle(_args, state, control, **_):
            if state.global_step == step and (ranks is None or rank() in ranks):
                action() if callable(action) else vars(control).update(dict.fromkeys(action, True))

        setattr(self, event, handle)


def train(task, *, stock=False, size=None, resume=None, on=(), again=False, hosts=False, **options):
    if hosts:
        os.environ["ABREAST_HOST"] = f"host-{rank() // 2}"
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = build(task, **options)
        for arguments in on:
            trainer.add_callback(On(*arguments))
        if not stock:
            assert prepare(trainer, size) is trainer
        trainer.train(resume_from_checkpoint=resume)
        if again:
            trainer.train()
    return SimpleNamespace(
        weights=torch.cat([one.detach().float().flatten() for one in trainer.model.parameters()]).cpu().numpy(),
        history=[without_times(entry) for entry in trainer.state.log_history],
        step=trainer.state.global_step,
        best=trainer.state.best_model_checkpoint,
        printed=printed.getvalue(),
    )


def without_times(metrics):
    return {name: value for name, value in metrics.items() if not name.endswith(TIMES)}


def predict(task, *, stock=False, **options):
    trainer = build(task, **options)
    trainer = trainer if stock else prepare(trainer)
    metrics, output = trainer.evaluate(), trainer.predict(rows(task, 9, 3))
    return SimpleNamespace(history=[without_times(metrics), without_times(output.metrics)], weights=output.predictions)


def look_around(task):
    trainer = prepare(build(task))
    return trainer.args.world_size, trainer.predict(rows(task, 1, 0).select([])).predictions


def train_with_made_up_speeds(task, **options):
    del os.environ["ABREAST_BALANCE"]
    balancing._WINDOW_SECONDS, balancing._NOISE = 0, 1
    balancing.Balancer._choose = lambda *_: Speeds((9.0, 1.0))
    return train(task, **options)


def train_and_die_in_a_save(task, step, **options):
    save = torch.save

    def dying_save(thing, path, **options):
        save(thing, path, **options)
        if f"checkpoint-{step}" in str(path) and str(path).endswith("optimizer.pt"):
            os._exit(1)

    torch.save = dying_save
    train(task, **options)


def train_on_the_simulated_device(task, **options):
    """accelerate knows no backend for it, so it is only told the device."""
    del os.environ["LOCAL_RANK"]
    torch.accelerator.empty_cache = lambda: None  # It has no allocator.
    os.environ["ACCELERATE_TORCH_DEVICE"] = f"{os.environ['ABREAST_DEVICE']}:{rank()}"
    return train(task, **options)


def retry_and_train_two(task):
    first = prepare(build(task))
    with contextlib.suppress(ValueError):
        first.train(resume_from_checkpoint=True)
    first.train()
    first.save_model("saved")
    first.accelerator.wait_for_everyone()
    loaded = type(first.model).from_pretrained("saved")
    assert all(map(torch.equal, loaded.parameters(), first.model.parameters()))
    assert type(build(task)) is Trainer
    return train(task)


def prepare_only(task, **options):
    prepare(build(task, **options))


def prepare_twice_with_another_release():
    versions.version = lambda package: "9.0.0" if package == "transformers" else version(package)
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        for _ in range(2):
            prepare_only("causal")
    return printed.getvalue()


def prepare_reward_trainer():
    model = transformers.GPT2ForSequenceClassification(model_for("sft", 0.0).config)
    model.config.num_labels = 1
    data = rows("dpo", 4, 0).remove_columns("prompt")
    prepare(RewardTrainer(model, RewardConfig("out", bf16=False), train_dataset=data, processing_class=tokenizer()))
