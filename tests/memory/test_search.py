import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastuda.memory.bank import Bank
from fastuda.memory.search import SEARCHES
from tests.support import needs_faiss

NAMES = ["torch", pytest.param("faiss", marks=needs_faiss)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("queries", "rows", "k"), [(32, 3000, 5), (1, 4, 4), (7, 50, 1)])
def test_finds_the_nearest_rows_of_the_live_bank(name, queries, rows, k, device):
    torch.manual_seed(0)
    search, wanted = SEARCHES[name], torch.randn(queries, 256, device=device)
    bank = torch.randn(rows, 256, device=device)
    for _ in range(2):
        exact = (wanted.double() @ bank.double().T).argsort(descending=True)[:, :k]
        assert torch.equal(search(wanted, bank, k), exact)
        bank.neg_()


@pytest.mark.parametrize("name", NAMES)
def test_a_nan_query_gives_real_rows(name, device):
    found = SEARCHES[name](torch.full((2, 8), torch.nan, device=device), torch.randn(9, 8, device=device), 3)
    assert set(found.flatten().tolist()) <= set(range(9))


@given(st.lists(st.integers(0, 5), min_size=1, max_size=30))
def test_the_last_row_of_a_repeated_index_wins(index):
    bank, rows, expected = Bank(6, 2), torch.arange(2.0 * len(index)).view(-1, 2), torch.zeros(6, 2)
    for place, row in zip(index, rows, strict=True):
        expected[place] = row
    bank.write(torch.tensor(index), rows.requires_grad_())
    assert torch.equal(bank.rows, expected)
    assert not bank.rows.requires_grad


def test_rows_that_are_not_finite_stay_out():
    bank = Bank(2, 2)
    bank.write(torch.tensor([0, 1]), torch.tensor([[1, torch.inf], [2, 3]]))
    assert bank.rows.tolist() == [[0, 0], [2, 3]]
