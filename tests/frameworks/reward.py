"""A reward that differs between responses, under the names that verl and OpenRLHF look for."""

import zlib


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return zlib.crc32(solution_str.encode()) / 2**32


def reward_func(queries, prompts, labels):
    return {"rewards": compute_score(None, queries[0], None)}
