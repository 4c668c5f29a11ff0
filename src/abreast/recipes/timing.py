"""The line about time that recipes end with."""

from statistics import fmean

import abreast


def print_time_over_ranks(run: abreast.Run, seconds: float) -> None:
    totals = run.gather(seconds)
    if run.rank == 0:
        print(f"Total time over ranks: min {min(totals):.2f} s, mean {fmean(totals):.2f} s, max {max(totals):.2f} s")
