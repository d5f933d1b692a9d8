"""Each term, in fp32, against its definition in float64: value and gradient."""

import copy
import math

import pytest
import torch

from fastuda.methods import Embeddings
from fastuda.methods.registry import check_method, known_terms
from fastuda.models.network import View
from fastuda.recipes.settings import make_config
from fastuda.runtime.errors import FastudaError
from tests import formulas
from tests.formulas import entropy, unit
from tests.methods.support import SOURCES, TARGETS, B, T, context, outputs, survey

REVERSAL = 2 / (1 + math.exp(-10 * T)) - 1


def pick(p, labels):
    return p[torch.arange(len(p)), labels]


def written(bank, index, rows):
    bank = bank.double().clone()
    for place, row in zip(index, rows.detach(), strict=True):
        bank[place] = row
    return bank


def reversed_gradient(x, term):
    x = x.clone()
    x.register_hook(lambda gradient: -REVERSAL * term.options.reversal * gradient)
    return x


def ncl(term, out, seen):
    o, classes = term.options, out.weak.p.shape[1]
    sources = written(seen.source_z(), out.source_index, unit(out.source.z))
    zs = written(seen.target().z, out.target_index, unit(out.weak.z))
    ps = written(seen.target().p, out.target_index, out.weak.p)
    near = (unit(out.weak.z.detach()) @ zs.T).argsort(descending=True)[:, : o.k]
    w = 1 - entropy(ps) / math.log(classes) if o.weighted else torch.ones(TARGETS)
    p_hat, z_hat = (torch.stack([sum(w[j] * bank[j] for j in row) / len(row) for row in near]) for bank in (ps, zs))
    view = getattr(out, o.view)
    instance = formulas.instance_correlation(view.z, z_hat, sources, 0.1, min(classes, B) - 1)
    return o.semantic * formulas.cross_correlation(view.p, p_hat) + o.instance * instance


def leco(term, out, seen):
    o = term.options
    weak, strong = out.weak.p.detach() if o.detach else out.weak.p, out.strong.p
    doubt = entropy(weak) if o.gate == "entropy" else 1 - ((out.weak.logits / 2.5).softmax(1) ** 2).sum(1)
    distance = {
        "l2": ((weak - strong) ** 2).sum(1),
        "l1": (weak - strong).abs().sum(1),
        "cosine": 1 - (unit(weak) * unit(strong)).sum(1),
        "supervise": -pick(strong, weak.argmax(1)).log(),
    }[o.distance]
    return (distance if o.gate == "none" else distance * (doubt < doubt.mean())).mean()


def adversarial(term, out, seen):
    halves = []
    for view, is_source in ((out.source, True), (out.weak, False)):
        x, p, weights = reversed_gradient(view.z, term), view.p.detach(), torch.ones(B)
        if term.name == "cdan":
            x = torch.einsum("bk,bd->bkd", p, x)
            x = (
                torch.einsum("bkd,kj,dj->bj", x, term.p_projection, term.z_projection)
                if p.shape[1] > 16
                else x.flatten(1)
            )
            weights = 1 + torch.exp(-entropy(p)) if term.options.entropy else weights
        guess = term.discriminator(x)[:, 0].sigmoid()
        halves.append(-(weights * (guess if is_source else 1 - guess).log()).sum() / weights.sum())
    return sum(halves) / 2


def mmd(term, out, seen):
    def kernel(x, powers):
        squared = ((x[:, None] - x) ** 2).sum(-1)
        return sum(torch.exp(-squared / (2 * 2.0**k * squared.mean().item())) for k in powers)

    k = kernel(torch.cat([out.source.z, out.weak.z]), range(-3, 2))
    if term.name == "jan":
        k = k * kernel(torch.cat([out.source.p, out.weak.p]), [0])
    signs = torch.tensor([1.0] * B + [-1.0] * B).double() / B
    return signs @ k @ signs


def mdd(term, out, seen):
    source, target = (
        pick(term.rival(reversed_gradient(view.z, term)).softmax(1), view.p.argmax(1))
        for view in (out.source, out.weak)
    )
    return -4 * source.log().mean() - (1 - target).log().mean()


def pseudo_labels(term, out, seen):
    student = out.strong if term.name == "fixmatch" else out.weak
    sure = out.weak.p.amax(1) > 0.9
    assert 0 < sure.sum() < B
    log_p, smoothing = student.p.log(), term.options.smoothing
    return -((1 - smoothing) * pick(log_p, out.weak.p.argmax(1)) + smoothing * log_p.mean(1))[sure].sum() / B


def atdoc(term, out, seen):
    all_p, p = seen.target().p.double(), out.weak.p
    votes = written(all_p**2 / (all_p**2).sum(0) * TARGETS / B, out.target_index, p**2 / (p**2).sum(0))
    cosines = unit(out.weak.z.detach()) @ written(seen.target().z, out.target_index, unit(out.weak.z)).T
    cosines[torch.arange(B), out.target_index] = -2
    weights, labels = votes[cosines.topk(5).indices].mean(1).max(1)
    return -T * (weights * pick(p, labels).log()).sum() / weights.sum()


def bnm(term, out, seen):
    p, rank = out.weak.p, min(out.weak.p.shape)
    fast = p.norm(dim=0).sort(descending=True).values[:rank].sum()
    return -(fast if term.options.fast else torch.linalg.matrix_norm(p, "nuc")) / rank


def afn(term, out, seen):
    lengths = [view.bottleneck.norm(dim=1) for view in (out.source, out.weak)]
    return sum(((each - (each.detach() + 1)) ** 2).mean() for each in lengths)


def daln(term, out, seen):
    classifier = term.context.network.head.classifier
    source, target = (classifier(reversed_gradient(view.z, term)).softmax(1) for view in (out.source, out.weak))
    return -(torch.linalg.matrix_norm(source, "nuc") - torch.linalg.matrix_norm(target, "nuc")) / B


def shot(term, out, seen):
    p, labels = out.weak.p, formulas.shot_labels(*seen.target())[out.target_index]
    return entropy(p).mean() - entropy(p.mean(0)) - 0.3 * pick(p, labels).log().mean()


def mcd(term, out, seen):
    return (out.weak.p - term.second(out.weak.z).softmax(1)).abs().sum() / out.weak.p.numel()


DEFINITIONS = {
    "ncl": ncl,
    "leco": leco,
    "mcc": lambda term, out, seen: formulas.mcc(out.weak.logits, 2.5, term.options.weighted),
    "entmin": lambda term, out, seen: entropy(out.weak.p).mean(),
    "infomax": lambda term, out, seen: entropy(out.weak.p).mean() - entropy(out.weak.p.mean(0)),
    **dict.fromkeys(["dann", "cdan"], adversarial),
    **dict.fromkeys(["dan", "jan"], mmd),
    **dict.fromkeys(["pl", "fixmatch"], pseudo_labels),
    **{"mdd": mdd, "atdoc": atdoc, "bnm": bnm, "afn": afn, "daln": daln, "shot": shot, "mcd": mcd},
    "adda": lambda term, out, seen: -term.discriminator(out.weak.z).sigmoid().log().mean(),
}
ABLATIONS = [
    *(("ncl", each) for each in [{"semantic": 0}, {"instance": 0}, {"weighted": False}, {"view": "weak"}, {"k": 50}]),
    *(("leco", each) for each in [{"gate": "none"}, {"gate": "entropy"}, {"detach": False}]),
    *(("leco", {"distance": distance, "detach": False}) for distance in ["l1", "cosine", "supervise"]),
    *[("mcc", {"weighted": False}), ("cdan", {"entropy": True}), ("bnm", {"fast": True}), ("pl", {"smoothing": 0.1})],
]


def test_every_term_has_a_definition():
    assert {name for name, term in known_terms().items() if term.__module__.startswith("fastuda")} == {
        *DEFINITIONS,
        "can",  # whose streams are its own; see test_staged.py
        "auto",  # whose head is its own; see test_fitting.py
    }


@pytest.mark.parametrize("classes", [3, 31])
@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in DEFINITIONS), *ABLATIONS], ids=str)
def test_value_and_gradient(name, options, classes, device):
    torch.manual_seed(classes)
    kind = known_terms()[name]
    term = kind(kind.Options(**options), context(classes))
    exact_term = copy.deepcopy(term).double()
    exact_term.context.network.double()
    term.context.network.to(device)
    source_z, target = unit(torch.randn(SOURCES, 256)), unit(torch.randn(TARGETS, 256))
    target = Embeddings(target, (3 * torch.randn(TARGETS, classes)).softmax(1))
    seen = survey(source_z, target)
    tensors = [torch.randn(3, B, 256), torch.randn(3, B, 256), 4 * torch.randn(3, B, classes)]
    integers = torch.randint(classes, (B,)), torch.randint(SOURCES, (B,)), torch.randint(TARGETS, (B,))

    def evaluate(function, module, dtype, where):
        leaves = [tensor.to(where, dtype).clone().requires_grad_() for tensor in tensors]
        views = tuple(View(*parts) for parts in zip(*leaves, strict=True))
        weights = [
            each for part in (module, module.context.network) for each in part.parameters() if each.requires_grad
        ]
        value = function(outputs(views, *(each.to(where) for each in integers)))
        gradients = torch.autograd.grad(1.7 * value, [*leaves, *weights], materialize_grads=True)
        return value.cpu().double(), [gradient.cpu().double() for gradient in gradients]

    getattr(term.to(device), "label", term.begin)(seen)
    value, gradients = evaluate(lambda out: sum(term(out).values()), term, torch.float32, device)
    exact, wanted = evaluate(lambda out: DEFINITIONS[name](exact_term, out, seen), exact_term, torch.float64, "cpu")
    torch.testing.assert_close(value, exact, rtol=1e-4, atol=1e-6)
    assert any(each.any() for each in wanted)
    for gradient, expected in zip(gradients, wanted, strict=True):
        assert (gradient - expected).norm() <= 1e-3 * expected.norm() + 1e-9


@pytest.mark.parametrize(
    ("method", "reason"),
    [
        ("nlc", "Unknown method 'nlc'"),
        ("ncl+", "Unknown method ''"),
        ("ncl+shot", "shot has stages of its own"),
        ("mcc+mcc", "twice"),
        ("source+ncl", "no adaptation"),
        ("dann+cdan", "cdan already includes dann"),
        ("infomax+entmin", "already includes"),
    ],
)
def test_a_senseless_method_is_refused_with_the_reason(method, reason):
    with pytest.raises(FastudaError, match=reason):
        check_method(method)


@pytest.mark.parametrize(("counts", "cautious"), [([7, 7, 6], False), ([16, 4, 0], True)])
def test_cautious_ncl_leaves_an_empty_class_empty(counts, cautious):
    torch.manual_seed(0)
    kind = known_terms()["ncl"]
    term = kind(kind.Options(cautious=True), context(3))
    p = (4 * torch.eye(3).repeat_interleave(torch.tensor(counts), 0)).softmax(1)
    term.begin(survey(torch.randn(SOURCES, 256), Embeddings(torch.randn(TARGETS, 256), p)))
    z, logits, index = torch.randn(B, 256), torch.randn(B, 3), torch.arange(B)
    logits[:, 2] = -20
    values = term(outputs((View(z, z, logits.requires_grad_()),) * 3, index, index, index))
    (gradient,) = torch.autograd.grad(values["semantic"], logits)
    assert (values["instance"] == 0) == (gradient[:, 2].abs().max() < 1e-6) == cautious


def test_ncl_needs_a_level():
    with pytest.raises(FastudaError, match="does nothing"):
        make_config({"source": "s", "target": "t", "ncl.semantic": 0, "ncl.instance": 0}).term_options()
