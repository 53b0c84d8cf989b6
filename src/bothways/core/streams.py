"""Random streams keyed by name, so that results are independent of execution order."""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Stream:
    """A 128-bit key. Equal keys give identical random numbers on any worker."""

    key: int

    def derive_child(self, *names: str | int) -> Stream:
        """Return the independent stream that is keyed by this stream's key and `names`."""
        key_path = "\0".join(map(str, (self.key, *names)))
        return Stream(int.from_bytes(blake2b(key_path.encode(), digest_size=16).digest()))

    def create_generator(self) -> np.random.Generator:
        return np.random.Generator(np.random.SFC64(self.key))

    def create_generator_factory(self) -> Callable[[int], np.random.Generator]:
        """Return a function that maps a replicate index to its generator.

        Each call resets one shared Philox generator, which is ten times faster than creating one.
        """
        seed_sequence = _ReplicateSeedSequence(self.key)
        bit_generator = np.random.Philox(seed_sequence)  # type: ignore[arg-type]
        generator, state = np.random.Generator(bit_generator), bit_generator.state
        counter = state["state"]["counter"]

        def seek_replicate(replicate: int) -> np.random.Generator:
            counter[3] = seed_sequence.replicate = replicate
            bit_generator.state, seed_sequence.spawn_count = state, 0
            return generator

        return seek_replicate


class _ReplicateSeedSequence(np.random.bit_generator.ISpawnableSeedSequence):
    """Makes `rng.spawn`, which SciPy's quasi-random samplers call, depend on the replicate."""

    def __init__(self, key: int) -> None:
        self.key, self.replicate, self.spawn_count = key, 0, 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.random.SeedSequence(self.key).generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> list[Any]:
        self.spawn_count += 1
        parent_sequence = np.random.SeedSequence(
            self.key, spawn_key=(self.replicate, self.spawn_count)
        )
        return parent_sequence.spawn(n_children)
