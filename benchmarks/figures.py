"""What the benchmarks share: taking turns, and showing a spread."""

import statistics


def turns(contenders, rounds, measure):
    """Each contender's results. The order rotates, and a first round warms up."""
    order = list(contenders)
    results = {name: [] for name in order}
    for number in range(rounds + 1):
        for name in order[number % len(order) :] + order[: number % len(order)]:
            result = measure(contenders[name])
            if number:
                results[name].append(result)
    return results


def spread(values):
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{median:8.2f} ({low:.2f}-{high:.2f})"
