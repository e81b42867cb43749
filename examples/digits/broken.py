from torch import nn
from training import Quantise, train


class QuantisedLinear(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, Quantise.forward(self.weight), self.bias)


train(QuantisedLinear)
