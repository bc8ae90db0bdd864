"""Reading one large CSV file, and a directory of PsychoPy-style files. The data are simulated."""

import random
from functools import partial

from case import Case, Job


def make_large_file(megabytes: int) -> Job:
    """Return a summary of two of the 12 columns in a CSV file of about `megabytes` MB."""
    rng = random.Random(0)
    lines, byte_count = ["subject,block,trial,task,stimulus,response,correct,rt,x,y,onset,browser\n"], 0
    while byte_count < megabytes * 10**6:
        index = len(lines)
        lines.append(
            f"s{index // 400},{index // 100 % 4},{index % 400},{rng.choice(['test', 'practice'])},"
            f"item{rng.randrange(500)}.png,{rng.choice('fj')},{rng.randrange(2)},"
            f"{rng.lognormvariate(0, 0.4):.4f},{rng.random():.3f},{rng.random():.3f},"
            f"{index * 1.7:.2f},firefox\n"
        )
        byte_count += len(lines[-1])
    spec = 'table d = "d.csv"\nquery mean_rt = mean(d.rt over d where d.task = test)'
    return Job(spec, {"d.csv": "".join(lines)})


def make_participant_files(file_count: int) -> Job:
    """Return a summary by file of `file_count` files, each with 300 rows and 60 columns."""
    rng = random.Random(0)
    names = ["task", "key_resp.keys", "key_resp.rt", "mouse.x", "trials.thisN"]
    names += [
        *(f"routine{index}.started" for index in range(52)),
        "participant",
        "expName",
        "psychopyVersion",
    ]
    files = {}
    for participant in range(file_count):
        lines = ["\ufeff" + ",".join(names) + ",\r\n"]
        for trial in range(300):
            key = rng.choice(["f", "j", "f", "j", "None"])
            rt = "" if key == "None" else rng.lognormvariate(0, 0.4)
            onsets = ",".join(f"{rng.uniform(0, 900):.7f}" if index % 4 == 0 else "" for index in range(52))
            task = "practice" if trial < 20 else "test"
            lines.append(f'{task},{key},{rt},"[0.1, 0.2]",{trial},{onsets},{participant},flanker,2025.1.1,\r\n')
        files[f"p{participant:03}.csv"] = "".join(lines)
    spec = """
        table raw = "p*.csv"
        table trials = raw where raw.task = test and raw."key_resp.rt" != missing
        query mean_rt = mean(trials."key_resp.rt" over trials by filename(trials))
    """
    return Job(spec, files)


CASES = [
    Case("table from one CSV file", partial(make_large_file, 1), partial(make_large_file, 100)),
    Case("table from PsychoPy files", partial(make_participant_files, 5), partial(make_participant_files, 500)),
]
