"""The methods in stages: what test_terms.py does not cover of their losses, and what each update may change."""

import json
from itertools import permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastuda
from fastuda.methods import Embeddings, Outputs, Stage
from fastuda.methods.registry import known_terms
from fastuda.models.network import View
from tests.formulas import unit
from tests.methods.support import SOURCES, TARGETS, B, context, outputs, survey
from tests.training.rig import Rig
from tests.training.test_faults import interrupt, stored
from tests.training.test_step import STAGED


def make(name, classes=4, smoothing=0.0, **options):
    torch.manual_seed(0)
    kind = known_terms()[name]
    return kind(kind.Options(start=0.2, **options), context(classes, label_smoothing=smoothing))


def assert_same_with_gradients(found, exact, leaves):
    torch.testing.assert_close(found.double(), exact, rtol=1e-4, atol=1e-6)
    for gradient, expected in zip(*(torch.autograd.grad(each, leaves) for each in (found, exact)), strict=True):
        assert (gradient - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("counts", [[3, 3, 3, 3], [5, 1, 6], [12]], ids=str)
def test_cans_loss(counts):
    term, labels = make("can"), torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    term.target_labels[:B] = labels
    z = torch.randn(2, B, 256, requires_grad=True)
    views = {name: View(each, each, each) for name, each in zip(("paired_source", "paired_target"), z, strict=True)}
    batch = Outputs(views, dict.fromkeys(views, torch.arange(B)), {"paired_source": labels}, torch.tensor(0.5))
    source, target = z.double()
    spread = torch.cdist(*[z.detach().double().flatten(0, 1)] * 2).square().mean()

    def kernel(a, b):
        return sum(torch.exp(-((a[:, None] - b) ** 2).sum(-1) / (2 * 2.0**k * spread)) for k in range(-3, 2)).mean()

    def mmd(first, second):
        a, b = source[labels == first], target[labels == second]
        return kernel(a, a) + kernel(b, b) - 2 * kernel(a, b)

    classes = range(len(counts))
    between = [mmd(*pair) for pair in permutations(classes, 2)]
    exact = sum(mmd(k, k) for k in classes) / len(counts) - sum(between) / max(len(between), 1)
    assert_same_with_gradients(sum(term(batch).values()), exact, [z])
    term.target_labels.fill_(-1)
    assert sum(term(batch).values()) == 0


def test_can_follows_the_target_and_drops_far_images_and_small_classes():
    term, axes = make("can", distance=0.1), torch.eye(5)
    source_labels = torch.arange(SOURCES) % 4
    # Class 0 has moved so far that its last image is at first nearer to class 1. The one before that is far from all.
    moved = [[0.6, 0, 0, 0, 0.8]] * 8 + [[0.2, 0, 0, 0, -1], [0.3, 0.35, 0, 0, 0.9]]
    target = unit(torch.cat([torch.tensor(moved), axes[[1] * 8 + [2] * 2]]))
    term.cluster(survey(axes[source_labels], Embeddings(target, None), source_labels))
    assert term.target_labels.tolist() == [0] * 8 + [-1, 0] + [1] * 8 + [-1] * 2
    drawn = [term.sampler(name)((0, 0), 5, B) for name in ("source_labels", "target_labels")]
    assert source_labels[drawn[0]].tolist() == term.target_labels[drawn[1]].tolist()
    assert set(source_labels[drawn[0]].tolist()) == {0, 1}


def test_the_other_losses_of_mcd_and_adda():
    z, labels = torch.randn(3, B, 256, requires_grad=True), torch.arange(B) % 4
    batch = outputs([View(each, each, each[:, :4]) for each in z], labels, labels, labels)
    mcd, adda = make("mcd", smoothing=0.2), make("adda")
    found = [sum(loss(batch).values()) for loss in (mcd.second_loss, adda.discrimination)]
    assert mcd.agreement(batch)["agreement"] == -mcd(batch)["discrepancy"]
    source, target, _ = z.double()
    log_p = make("mcd").second.double()(source).softmax(1).log()
    assert_same_with_gradients(found[0], -(0.8 * log_p[range(B), labels] + 0.2 * log_p.mean(1)).mean(), [z])
    guess = make("adda").discriminator.double()
    exact = -(guess(source).sigmoid().log().mean() + (1 - guess(target).sigmoid()).log().mean()) / 2
    assert_same_with_gradients(found[1], exact, [z])


def test_mcd_ends_with_the_mean_of_both_classifiers():
    mcd, z = make("mcd"), torch.randn(TARGETS, 256)
    classifier = mcd.context.network.head.classifier
    expected = (classifier(z) + mcd.second(z)) / 2
    mcd.stages()[-1].refresh(None)
    torch.testing.assert_close(classifier(z), expected)


EMBEDDING = {"backbone.0", "head.bottleneck", "head.norm"}
CHANGES = {
    "shot": [EMBEDDING],
    "mcd": [EMBEDDING | {"head.classifier", "mcd.second"}, {"head.classifier", "mcd.second"}, *[EMBEDDING] * 4],
    "adda": [{"adda.discriminator"}, EMBEDDING],
    "can": [EMBEDDING | {"head.classifier"}],
}


@pytest.mark.parametrize("method", STAGED)
def test_each_update_changes_its_own_parts_alone(toy, method):
    rig, changed = Rig(toy | {"method": method}), []
    weights, before = dict(rig.step.trained.named_parameters()), {}
    rig.step.optimizer.register_step_pre_hook(lambda *_: before.update({k: v.clone() for k, v in weights.items()}))

    def note(*_):
        moved = (name for name in weights if not torch.equal(weights[name], before[name]))
        changed.append({".".join(name.removeprefix("terms.").split(".")[:2]) for name in moved})

    rig.step.optimizer.register_step_post_hook(note)
    list(rig.run(range(1)))
    assert changed == CHANGES[method]


def test_addas_source_encoder_is_the_warm_ups_and_stays_so(toy):
    rig = Rig(toy | {"method": "adda"})
    list(rig.engine.run(rig.engine.runner(rig.parts.stages[0], 3), range(3)))
    rig.refresh()
    warmed = {name: tensor.clone() for name, tensor in rig.step.network.state_dict().items()}
    list(rig.run(range(3, 6)))
    torch.testing.assert_close(rig.step.trained["terms"]["adda"].source_network.state_dict(), warmed, rtol=0, atol=0)


@given(st.integers(0, 50), st.integers(0, 60), st.integers(1, 20))
def test_refreshes_are_evenly_spaced(first, count, refreshes):
    stretches = Stage(range(first, first + count), refreshes=refreshes).stretches()
    assert [step for stretch in stretches for step in stretch] == list(range(first, first + count))
    assert len(stretches) == max(min(refreshes, count), 1)
    assert max(map(len, stretches)) - min(map(len, stretches)) <= 1


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("method", [*STAGED, "daln"])
def test_it_learns_and_resumes_exactly(toy, tmp_path, method, frozen):
    settings = toy | {"method": method, "freeze_backbone": frozen, "steps": 30, "warmup": 0.6}
    settings |= {f"{method}.refreshes": 3} if method in ("shot", "can") else {}
    whole = fastuda.train(**settings, out=tmp_path / "whole")
    assert whole.metrics["accuracy"] > 60
    assert whole.evaluate(toy["target"], device="cpu")["accuracy"] == whole.metrics["accuracy"]
    settings |= {"out": tmp_path / "broken", "resume": True}
    for step in (17, 19, 21, 29):  # as adaptation starts, between refreshes, before one, and at the end
        interrupt(step, settings)
    assert stored(fastuda.train(**settings).folder) == stored(whole.folder)


def test_shot_reads_no_source_image_while_it_adapts_and_smooths_its_labels(toy, tmp_path):
    run = fastuda.train(**toy, method="shot", out=tmp_path)
    assert run.config.label_smoothing == 0.1
    last = json.loads((tmp_path / "log.jsonl").read_text().splitlines()[-1])
    assert list(last) == ["step", "shot.information", "shot.cross_entropy", "loss", "target_information"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"method": "shot", "warmup": 0}, "warmup must be above 0"), ({"method": "can", "rebalance": True}, "its own")],
)
def test_settings_that_a_method_cannot_follow_are_refused(toy, tmp_path, settings, reason):
    with pytest.raises(fastuda.FastudaError, match=reason):
        fastuda.train(**toy | settings, out=tmp_path)
