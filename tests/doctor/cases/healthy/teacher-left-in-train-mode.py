import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
teacher, student = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), nn.Linear(4, 2)
opt = torch.optim.SGD(student.parameters(), lr=0.1)
for _ in range(5):
    x = torch.randn(8, 4)
    opt.zero_grad()
    F.mse_loss(student(x), teacher(x)).backward()
    opt.step()
