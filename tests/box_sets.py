"""Inputs for NMS, ordinary and awkward: each function gives `count` boxes, from torch's global seed."""

import math

import torch


def clustered(count):
    """Fifty proposals for each object, in an image that grows with their number."""
    objects = max(count // 50, 2)
    sides = (torch.randn(objects, 1) * 0.5 + torch.randn(objects, 2) * 0.25).exp() * 60
    low = torch.rand(objects, 2) * 200 * math.sqrt(objects)
    owner = torch.randint(objects, (count,))
    return torch.cat([low, low + sides], 1)[owner] + torch.randn(count, 4) * 0.05 * sides[owner].repeat(1, 2)


def disjoint(count):
    cell, across = torch.randperm(count), math.isqrt(count) + 1
    low = torch.stack([cell % across, cell // across], 1) * 20 + torch.rand(count, 2) * 4
    return torch.cat([low, low + 8 + torch.rand(count, 2) * 7], 1)


def scattered(count):
    """Of every size, piled into one image."""
    center, sides = torch.rand(count, 2) * 1000, (torch.rand(count, 1) * 4.5 + torch.randn(count, 2) * 0.3).exp() * 4
    return torch.cat([center - sides / 2, center + sides / 2], 1)


def one_huge_box(count):
    boxes = disjoint(count)
    boxes[:1] = torch.tensor([0, 0, 1e9, 1e9])
    return boxes


def one_far_box(count):
    boxes = disjoint(count)
    boxes[:1] = torch.tensor([1e9, 1e9, 2e9, 2e9])
    return boxes


def far_apart_groups(count):
    return disjoint(count) + (torch.rand(count, 1) < 0.5) * 4e6


def far_away_with_padding(count):
    return (disjoint(count) + 4e6) * (torch.rand(count, 1) < 0.7)


def crossing_strips(count):
    place = torch.randperm(count) * 2.0
    strips = torch.stack([place, place * 0, place + 1, place * 0 + 2 * count], 1)
    return torch.where(torch.rand(count, 1) < 0.5, strips, strips[:, [1, 0, 3, 2]])


def identical(count):
    return torch.tensor([10.0, 20, 50, 70]).repeat(count, 1)


def chain(count):
    """Each overlaps the next, so with scores in order each one's fate hangs on the one before."""
    x = torch.arange(count) * 2.0
    return torch.stack([x, x * 0, x + 10, x * 0 + 10], 1)


ALL = [
    clustered,
    disjoint,
    scattered,
    one_huge_box,
    one_far_box,
    far_apart_groups,
    far_away_with_padding,
    crossing_strips,
    identical,
    chain,
]
