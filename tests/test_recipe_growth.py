"""Large recipes, costly patterns, and what the built-in ones drop."""

import numpy as np
import pytest

import loadstone
from loadstone import MismatchError, Recipe, Rule
from loadstone._transforms.recipes.patterns import Pattern

ONE = np.ones(2, np.float32)


@pytest.mark.parametrize("form", ["a.%d.w", "a.%d.{x}", "*.%d.w", "*.%d.*"])
def test_a_name_is_tried_against_few_of_many_rules(monkeypatch, form):
    tries, match = [], Pattern.match
    monkeypatch.setattr(Pattern, "match", lambda *given: tries.append(1) or match(*given))
    recipe = Recipe([Rule(form % n, f"b{n}") for n in range(400)])
    assert list(recipe({f"a.{n}.w": ONE for n in range(400)})) == [f"b{n}" for n in range(400)]
    assert len(tries) <= 2 * 400


def test_the_first_rule_still_wins():
    recipe = Recipe([Rule("a.b", "exact"), Rule("*.b", "*.suffix"), Rule("a.*", "prefix.*")])
    names = ["a.b", "a.c.b", "a.c"]
    assert list(recipe(dict.fromkeys(names, ONE))) == ["exact", "a.c.suffix", "prefix.c"]


@pytest.mark.parametrize("source", ["*a" * 30 + "*b", "{x:a|aa}" * 60 + "b"])
def test_no_pattern_takes_exponential_time(source):
    with pytest.raises(MismatchError, match="No rule takes"):
        Recipe([Rule(source, drop=True)])({"b" + "a" * 200: ONE, "a" * 100 + "cb!": ONE})


def test_many_fields_capture_as_few_do():
    name = "é\udc80" * 30 + ".x.(y)/" + "12"
    recipe = Recipe([Rule("*.*.{a}/{n+10}", "{n}|{a}|*|*")])
    assert list(recipe({name: ONE})) == [f"2|(y)|{name[:60]}|x"]


@pytest.mark.parametrize("slot", ["Adafactor_1", "BERTAdam", "adafactor_vr", "Momentum", "Lion/m"])
def test_bert_drops_the_slots_of_any_optimizer(slot):
    kept = ["bert/embeddings/word_embeddings", "bert/pooler/dense/bias", "output_weights"]
    names = [*kept, *(f"{name}/{slot}" for name in kept), "beta1_power_1", "good_steps"]
    assert len(Recipe.load("bert-google-tf1")(dict.fromkeys(names, ONE))) == len(kept)


def test_a_rules_cast_leaves_counters_and_integers_alone():
    tensors = {"w": ONE, "ids": np.arange(2), "state.0.step": np.array(3000, np.float32)}
    made = loadstone.load(Recipe([Rule("*", "*", dtype="float16")])(tensors))
    assert [array.dtype for array in made.values()] == [np.float16, np.int64, np.float32]
