"""`abreast check` raises no alarm on sound scripts for Hugging Face's Trainer, Accelerate and Lightning."""

from pathlib import Path

import pytest
from checks import check

pytestmark = pytest.mark.slow

TRAINER = """
    import transformers
    transformers.set_seed(0)
    def rows(count, seed):
        return [{"input_ids": x.mul(9).abs().long() % 32, "labels": y} for x, y in table(count, seed)]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=32, hidden_dropout_prob=0., attention_probs_dropout_prob=0., **sizes)
    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, per_device_train_batch_size=4, gradient_accumulation_steps=2, num_train_epochs=3,
        eval_strategy="epoch", save_strategy="epoch", save_total_limit=1, logging_steps=2, disable_tqdm=True,
    )
    transformers.Trainer(
        transformers.BertForSequenceClassification(config), arguments, train_dataset=rows(64, 0),
        eval_dataset=rows(21, 1), compute_metrics=lambda found: {"rows": len(found.label_ids)},
    ).train()
"""
ACCELERATE = """
    from accelerate import Accelerator
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), network()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, 2 * 6)
    loaders = DataLoader(table(96), 8, shuffle=True), DataLoader(table(21, seed=1), 4)
    model, optimizer, schedule, train, held = accelerator.prepare(model, optimizer, schedule, *loaders)
    for epoch in range(2):
        for x, y in train:
            with accelerator.accumulate(model):
                accelerator.backward(F.cross_entropy(model(x), y))
                optimizer.step(), schedule.step(), optimizer.zero_grad()
        with torch.no_grad():
            hits = torch.cat([accelerator.gather_for_metrics(model(x).argmax(1) == y) for x, y in held])
        assert len(hits) == 21
    accelerator.end_training()
"""
LIGHTNING = """
    import lightning as L
    class Classifier(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network(nn.BatchNorm1d(6))
        def training_step(self, batch, _):
            self.log("loss", loss := F.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)
            return loss
        def validation_step(self, batch, _):
            scores = {"error": F.cross_entropy(self.net(batch[0]), batch[1]), "rows": float(len(batch[0]))}
            self.log_dict(scores, sync_dist=True)
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())
    L.seed_everything(0)
    trainer = L.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, accumulate_grad_batches=2, enable_progress_bar=False
    )
    trainer.fit(Classifier(), DataLoader(table(96), 8, shuffle=True), DataLoader(table(24, seed=1), 4))
"""


@pytest.mark.parametrize("text", [TRAINER, ACCELERATE, LIGHTNING], ids=["Trainer", "Accelerate", "Lightning"])
def test_no_alarm_and_no_file_put_back(text):
    report, _ = check(text)
    assert (report["findings"], report["ending"], report["put_back"]) == ([], "finished", [])
    assert {"partial-eval", "missed-data"} <= (checked := {one["kind"] for one in report["checked"]})
    assert "padded-eval" in checked or text is LIGHTNING
    if text is TRAINER:
        assert [path.name for path in Path("out").iterdir()] == ["checkpoint-12"]
