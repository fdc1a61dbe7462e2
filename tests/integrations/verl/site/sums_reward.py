import re

LONGEST = 60


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    """Half for ending on the right number, and half for being brief."""
    correct = re.findall(r"\d+", solution_str)[-1:] == [ground_truth]
    return 0.5 * correct + 0.5 * max(1 - len(solution_str) / LONGEST, 0)
