"""What each of two ranks runs under torchrun. It saves what it saw for the test to check."""

import os
import pickle
import sys
import time
from pathlib import Path

import torch
from torch import distributed as dist

from rollout import RolloutError, RolloutPool

from .models import fixed, random_prompts, tiny_model
from .processes import addresses, family

folder, results = sys.argv[1:]
dist.init_process_group("gloo", store=dist.FileStore(f"{results}/store", 2), rank=int(os.environ["RANK"]), world_size=2)
rank, world, prompts = dist.get_rank(), dist.group.WORLD, random_prompts(40, 7)
seen = {"errors": []}
for wrong in ({"max_num_seqs": 1 - rank}, {"devices": [99]}, {"devices": [rank]}, {"start_timeout": 600 - 601 * rank}):
    try:
        RolloutPool(folder, group=world, **wrong)
    except RolloutError as error:
        seen["errors"].append((type(error).__name__, str(error)))

with RolloutPool(
    folder, group=world, seed=0, max_num_seqs=8, kv_cache_bytes=1 << 24, share_gpus_for_tests=True
) as pool:
    seen |= {"workers": pool.workers(), "before": pool.generate(prompts, fixed(8, n=2, seed=None))}
    seen["report"] = pool.update_weights(torch.nn.parallel.DistributedDataParallel(tiny_model(seed=1)))
    seen["addresses"] = addresses(family())
    time.sleep(2 * rank)  # rank 0 is closing meanwhile
    seen["after"] = pool.generate(prompts, fixed(8, n=2, seed=None))
Path(results, str(rank)).write_bytes(pickle.dumps(seen))
dist.destroy_process_group()
