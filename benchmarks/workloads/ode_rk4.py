"""RK4 integration of an ensemble of damped pendulums until a tensor-valued convergence test passes."""

# %% setup
import torch

torch.manual_seed(0)
n, dt, tol, max_steps = 4096, 0.02, 1e-4, 5000
theta0 = 4 * torch.rand(n) - 2
omega0 = 0.5 * torch.randn(n)
stiffness = 9.81 / (0.5 + torch.rand(n))
damping = 0.4 + 0.4 * torch.rand(n)


def accel(theta, omega):
    return -stiffness * torch.sin(theta) - damping * omega - 0.05 * omega * omega.abs()


# %% run
theta, omega = theta0.clone(), omega0.clone()
dissipated = torch.zeros(n)
for step in range(max_steps):
    v1, a1 = omega, accel(theta, omega)
    v2 = omega + 0.5 * dt * a1
    a2 = accel(theta + 0.5 * dt * v1, v2)
    v3 = omega + 0.5 * dt * a2
    a3 = accel(theta + 0.5 * dt * v2, v3)
    v4 = omega + dt * a3
    a4 = accel(theta + dt * v3, v4)
    theta = theta + dt / 6 * (v1 + 2 * v2 + 2 * v3 + v4)
    omega = omega + dt / 6 * (a1 + 2 * a2 + 2 * a3 + a4)
    dissipated += dt * damping * omega**2
    energy = 0.5 * omega**2 + stiffness * (1 - torch.cos(theta))
    if energy.max() < tol:
        print(f"at rest after {step + 1} steps")
        break
result = dissipated.mean()


# %% peer-setup
@torch.compile
def compiled_rk4(theta, omega, dissipated):
    v1, a1 = omega, accel(theta, omega)
    v2 = omega + 0.5 * dt * a1
    a2 = accel(theta + 0.5 * dt * v1, v2)
    v3 = omega + 0.5 * dt * a2
    a3 = accel(theta + 0.5 * dt * v2, v3)
    v4 = omega + dt * a3
    a4 = accel(theta + dt * v3, v4)
    theta = theta + dt / 6 * (v1 + 2 * v2 + 2 * v3 + v4)
    omega = omega + dt / 6 * (a1 + 2 * a2 + 2 * a3 + a4)
    energy = 0.5 * omega**2 + stiffness * (1 - torch.cos(theta))
    return theta, omega, dissipated + dt * damping * omega**2, energy.max() < tol


# %% peer
theta, omega = theta0.clone(), omega0.clone()
dissipated = torch.zeros(n)
for step in range(max_steps):
    theta, omega, dissipated, converged = compiled_rk4(theta, omega, dissipated)
    if converged:
        print(f"at rest after {step + 1} steps")
        break
result = dissipated.mean()
