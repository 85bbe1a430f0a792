"""Outwaiting a server, where the libraries' own retries end: in the middle of a long read."""

from time import sleep

from common.messages import note

BUSY = 202, 408, 429, *range(500, 600)  # what a server answers that may do better later
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 30  # seconds; each pause is twice the one before
FEW, MANY = 3, 25  # tries in a row, which take about two seconds and ten minutes


class Patience:
    def __init__(self, name: str):
        self.name, self.failures, self.furthest = name, 0, 0

    def wait(self, problem: object, reached: int, most: int) -> bool:
        """Pause, unless `most` tries have failed since the read last `reached` further."""
        if reached > self.furthest:
            self.failures, self.furthest = 0, reached
        if self.failures >= most:
            return False
        pause = min(FIRST_PAUSE * 2**self.failures, LONGEST_PAUSE)
        if self.failures >= FEW:
            note(f"{self.name}: {problem}; trying again in {pause:g} seconds")
        sleep(pause)
        self.failures += 1
        return True
