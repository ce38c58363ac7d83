import torch
from torch import nn

import fxq
from tests.support import check_export


class Messages(nn.Module):
    def __init__(self):
        super().__init__()
        self.send, self.read = nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, nodes, edges):
        return self.read(nodes.index_add(0, edges[1], self.send(nodes)[edges[0]]))


def test_the_nodes_of_a_graph_are_not_cut_like_samples(path):
    model, batches = Messages(), [(torch.randn(n, 16), torch.randint(n, (2, 3 * n))) for n in range(20, 26)]
    check_export(model, fxq.quantize(model, batches), path, *batches[0])
