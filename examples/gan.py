"""A GAN that learns a ring of points: two models, two optimizers, and two loops over each batch.

abreast run -n 2 examples/gan.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import abreast

NOISE, WIDTH = 8, 64

parser = argparse.ArgumentParser()
parser.add_argument("--out", default="runs/gan")
parser.add_argument("--steps", type=int, default=2000)
arguments = parser.parse_args()


def network(inputs, outputs, *norm):
    hidden = [nn.Linear(inputs, WIDTH), *norm, nn.LeakyReLU(0.2), nn.Linear(WIDTH, WIDTH), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


def fakes(like):
    return generator(torch.randn(len(like), NOISE, device=like.device))


with abreast.start(arguments.out, config=arguments, progress=True) as run:
    ring = F.normalize(torch.randn(4096, 2)) + 0.02 * torch.randn(4096, 2)
    generator, critic = network(NOISE, 2, nn.BatchNorm1d(WIDTH)).to(run.device), network(2, 1).to(run.device)
    for_generator = torch.optim.Adam(generator.parameters(), lr=5e-4, betas=(0.5, 0.9))
    for_critic = torch.optim.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.9))
    run.attach(generator=generator, critic=critic, for_generator=for_generator, for_critic=for_critic)

    for batch in run.batches(ring, size=128, micro=64, steps=arguments.steps):
        for real in batch:
            batch.backward(F.softplus(-critic(real)).mean() + F.softplus(critic(fakes(real).detach())).mean())
        for_critic.step()
        critic_loss = batch.means["loss"]

        for real in batch:  # The same samples, and new noise.
            batch.backward(F.softplus(-critic(fakes(real))).mean())
        for_generator.step()
        for_generator.zero_grad()
        for_critic.zero_grad()

        if run.step % 100 == 0 or run.step == arguments.steps:
            distance = run.evaluate(ring, lambda real: {"off_ring": (fakes(real).norm(dim=1) - 1).abs()}, micro=512)
            run.log(critic_loss=critic_loss, generator_loss=batch.means["loss"], **distance)
