"""Gradients through a closure, and with respect to an object that serves its attributes from a dict."""

import torch
from torch.testing import assert_close

import torchrules


class Trajectory:
    def __init__(self, initial_state, **properties):
        self.initial_state = initial_state
        self.properties = properties

    def __getattr__(self, name):
        return self.properties[name]


def g(psi, traj):
    return torch.vdot(psi, traj.D @ psi).real


psi = torch.randn(4, dtype=torch.complex128)
D = torch.randn(4, 4, dtype=torch.complex128)
D = (D + D.mH) / 2
traj = Trajectory(psi.clone(), D=D)

of_psi = torchrules.grad(lambda psi: g(psi, traj))(psi)
assert_close(-0.5 * of_psi, -D @ psi, rtol=0, atol=1e-14)

of_traj = torchrules.grad(g, argnums=1)(psi, traj)
assert type(of_traj) is Trajectory
assert_close(of_traj.D, torch.outer(psi, psi.conj()))

# `g` does not use the initial state. Its gradient is zeros, or an error that names it; never None.
assert_close(of_traj.initial_state, torch.zeros_like(psi))
try:
    torchrules.grad(g, argnums=1, unused="raise")(psi, traj)
except torchrules.RuleError as error:
    print(error)
