"""The code recipe's models, schedules and searches."""

import itertools
import math

import pytest
import torch
from torch import nn

from abreast.recipes.code import PRESETS, Config, keystrokes, models, sources, tokens
from abreast.recipes.code.completer import CachedPredictor, Completer
from abreast.recipes.code.next_byte import ByteModel
from abreast.recipes.code.suggester import Suggester, before_loop
from abreast.recipes.code.tokens import BOUNDARY, Tokenizer
from abreast.recipes.code.training import optimizer_and_schedule

kinds = pytest.mark.parametrize("kind", ["transformer", "lstm"])


def random_model(kind, vocabulary=256):
    torch.manual_seed(0)
    model = models.build(Config(model=kind, width=16, heads=2, layers=2, length=12), vocabulary)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return model.eval()


class Table(nn.Module):
    """A model whose next token depends on the last alone."""

    def __init__(self, tokenizer, chances):
        super().__init__()
        number = {piece.decode(errors="replace"): token for token, piece in enumerate(tokenizer.pieces)}
        self.logits = nn.Parameter(torch.full([len(tokenizer.pieces)] * 2, -60.0), requires_grad=False)
        self.logits[:, BOUNDARY] = -20
        for last, following in chances.items():
            for piece, chance in following.items():
                self.logits[number.get(last, last), number.get(piece, piece)] = math.log(chance)

    def forward(self, tokens, state):
        return self.logits[tokens], None


def completer(chances, tokenizer=None):
    tokenizer = tokenizer or Tokenizer()
    return Completer(Table(tokenizer, chances), tokenizer, 8)


@kinds
def test_a_state_stands_for_the_tokens_before(kind):
    """So the model is causal too."""
    model, text = random_model(kind), torch.randint(256, (3, 12))
    parts, state = [], None
    for part in text.split([4, 1, 1, 5, 1], dim=1):
        logits, state = model(part, state)
        parts.append(logits)
    torch.testing.assert_close(torch.cat(parts, dim=1), model(text)[0], atol=1e-4, rtol=1e-4)


@kinds
def test_cached_states_change_no_prediction(kind):
    model, text = random_model(kind), tuple(range(1, 40))
    caching = CachedPredictor(model, 12)
    for end in [*range(1, 40), 37, 20, 26]:
        torch.testing.assert_close(caching.log_probs(text[:end]), CachedPredictor(model, 12).log_probs(text[:end]))
    torch.testing.assert_close(caching.log_probs(text), model(torch.tensor([text[-12:]]))[0][0, -1].log_softmax(0))


def rates(config, steps):
    optimizer, schedule = optimizer_and_schedule(config, nn.Linear(1, 1), steps)
    for _ in range(steps):
        yield optimizer.param_groups[0]["lr"]
        optimizer.step()
        schedule.step()


def test_the_schedules():
    noam = list(rates(Config(**PRESETS["reference"] | {"warmup": 4, "factor": 2.0}), 16))
    assert [noam[0], noam[3], noam[15]] == pytest.approx([2 / 512**0.5 / divisor for divisor in (8, 2, 4)])
    cosine = list(rates(Config(lr=2.0, warmup=4), 24))
    assert [cosine[0], cosine[3], cosine[13], cosine[23]] == pytest.approx([0.5, 2, 1.02, 0.04])
    assert list(rates(Config(lr=2.0), 1)) == pytest.approx([0.04])


def test_a_prompt_may_end_inside_a_token():
    tokenizer = Tokenizer(tokens.train_bpe(["x return y", "x rest"] * 9, 300))
    words = completer({"x": {" return": 0.7, " rest": 0.3}, " return": {" y": 1}}, tokenizer)
    for end in range(len("x return y") + 1)[1:]:
        assert words.greedy("x return y"[:end], 5) == words.beam("x return y"[:end], 5, 1) == "x return y"[end:]
    assert words.greedy("x res", 5) == "t"
    assert {words.sample("x re", 5, 1.0, 1.0, seed) for seed in range(30)} == {"turn y", "st"}


def test_beams_find_what_greed_misses():
    forked = completer({"a": {"b": 0.6, "c": 0.4}, "b": {"x": 0.4, "y": 0.3, "z": 0.3}, "c": {"d": 1}})
    assert (forked.greedy("a", 2), forked.beam("a", 2, 2), forked.beam("a", 9, 3)) == ("bx", "cd", "cd")


def test_sampling_follows_its_settings():
    letters = completer({"a": {"b": 0.6, "c": 0.3, "d": 0.1}})

    def drawn(temperature, top_p):
        return [letters.sample("a", 3, temperature, top_p, seed) for seed in range(60)]

    assert drawn(1.0, 1.0) == drawn(1.0, 1.0)
    assert [{*drawn(1.0, 1.0)}, {*drawn(1.0, 0.8)}, {*drawn(1e-30, 1.0)}] == [{*"bcd"}, {*"bc"}, {"b"}]


def test_no_half_of_a_character_is_shown():
    accents = completer({"": {0xC3: 1}, 0xC3: {0xA9: 1}, 0xA9: {0xC3: 1}})
    assert [accents.greedy("", count) for count in (1, 2, 3, 4)] == ["", "é", "é", "éé"]
    assert accents.greedy("é" * 100_000, 2) == "é"


def test_a_right_suggestion_costs_one_key_and_ends_at_a_word_boundary():
    chain = completer({last: {following: 1} for last, following in itertools.pairwise("self.( up")})
    assert list(keystrokes.strokes(chain, "", "self.( up")) == ["s", "elf", ".( ", "up"]
    assert list(keystrokes.strokes(chain, "s", "ell.(u")) == [*"ell.(u"]
    assert len(list(keystrokes.strokes(chain, "xs", "elfs"))) == 2


def test_passages_cover_their_files(tmp_path):
    for name, text in {"a.py": "é = 1\n\n" * 400, "b.py": "b" * 1600 + "\nc\n", "c.py": "c"}.items():
        (tmp_path / name).write_text(text, "utf-8")
    found = sources.scan([tmp_path]).found
    typed = dict.fromkeys(found, "")
    for passage in keystrokes.passages(found, None):
        before, text = passage.read()
        assert before == typed[passage.source]
        typed[passage.source] += text
    assert typed == {source: source.read() for source in found}
    assert len(keystrokes.passages(found, 1500)) == 3


def test_the_next_byte_adds_up_the_tokens_that_begin_alike():
    tokenizer = Tokenizer(tokens.train_bpe(["x return rest y"] * 9, 300))
    model = ByteModel(completer({"x": {" return": 0.6, " rest": 0.3, " y": 0.1}}, tokenizer))
    assert model.chances(b"x ")[[ord("r"), ord("y")]] == pytest.approx([0.9, 0.1], abs=1e-3)
    assert model.chances(b"x re")[[ord("t"), ord("s")]] == pytest.approx([2 / 3, 1 / 3], abs=1e-3)
    assert model.chances("x é".encode()[:-1]).sum() == pytest.approx(1)


def test_a_suggestion_goes_on_only_while_that_is_likely_to_pay():
    sure = {last: {following: 1} for last, following in itertools.pairwise("ab.cd efg")}
    suggester = Suggester(completer(sure | {"f": {"g": 0.5, "h": 0.5}}))
    assert suggester.suggest("a") == "b.cd "
    assert suggester.suggest("ab.", one_word=True) == "cd"
    assert suggester.suggest("ab.cd ef") in ("g", "h")


def test_the_file_supplies_what_the_model_does_not_know_and_an_indent_ends():
    suggester = Suggester(completer({last: dict.fromkeys("fo_bar\n x", 0.1) for last in "fo_bar\n x"}))
    assert suggester.suggest("\n    foo_bar" * 3 + "\n    fo", one_word=True) == "o_bar"
    assert suggester.complete("\n    foo_bar" * 3 + "\n ", 6) == "   foo"


def test_a_completion_stops_before_it_loops():
    circle = completer({last: {following: 1} for last, following in itertools.pairwise("x =f(y)\nx")})
    assert Suggester(circle).complete("\n", 1000) == "x =f(y)"
    assert before_loop("a = 1\n" + "self.value = other.value\n    " * 2) == "a = 1\nself.value = other.value"
    fine = "self.first_name = first_name\n" + " " * 40 + "self.last_name = last_name\n" + " " * 40
    assert before_loop(fine) == fine
