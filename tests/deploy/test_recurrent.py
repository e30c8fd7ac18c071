"""Recurrent layers take any length and batch, with their hidden state as an argument or without."""

import pytest
import torch
from torch import nn

from fxquant.errors import ExportError
from tests.deploy.sessions import Session, assert_same, calibrated_on, deploy


class Tagger(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.first, self.rnn = nn.Linear(4, 6), rnn
        self.last = nn.Linear((rnn.proj_size or rnn.hidden_size) * (1 + rnn.bidirectional), 5)

    def forward(self, x, hidden=None):
        y, hidden = self.rnn(self.first(x), hidden)
        return self.last(y), hidden


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda: nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True), id="lstm"),
        pytest.param(lambda: nn.GRU(6, 8, bias=False), id="gru"),
        pytest.param(lambda: nn.RNN(6, 8, nonlinearity="relu", bidirectional=True), id="relu"),
    ],
)
def test_any_length_and_batch(build, tmp_path):
    prepared = calibrated_on(Tagger(build()), {"x": torch.randn(8, 8, 4)})
    session = Session(deploy(prepared, tmp_path, torch.randn(3, 5, 4), dynamic_axes={"x": {0: "rows", 1: "columns"}}))
    for x in (torch.randn(1, 1, 4), torch.randn(2, 23, 4), torch.randn(17, 2, 4)):
        assert_same(prepared(x), session(x=x))


def test_a_stream_in_chunks_equals_the_whole_sequence(tmp_path):
    model, x = Tagger(nn.LSTM(6, 8)).eval(), torch.randn(12, 2, 4)
    prepared, hidden = calibrated_on(model, {"x": x}), [torch.zeros(1, 2, 8)] * 2
    session = Session(deploy(prepared, tmp_path, (x[:1], tuple(hidden)), dynamic_axes={"x": {0: "length"}}))
    parts = []
    for chunk in x.split([1, 7, 4]):
        y, *hidden = session(x=chunk, hidden_0=hidden[0], hidden_1=hidden[1]).values()
        parts.append(y)
    assert_same(prepared(x), [torch.cat(parts), hidden])
    assert_same(model(x), [torch.cat(parts), hidden], 25)


def test_an_lstm_with_a_projection_is_refused_for_a_dynamic_length(tmp_path):
    prepared = calibrated_on(Tagger(nn.LSTM(6, 8, proj_size=4)), {"x": torch.randn(8, 8, 4)})
    with pytest.raises(ExportError, match="axis 0 of 'x'"):
        deploy(prepared, tmp_path, torch.randn(3, 2, 4), dynamic_axes={"x": {0: "length"}})
