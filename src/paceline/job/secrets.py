"""Keeps a job's secrets out of the records that are made of it."""

from __future__ import annotations

import os

from paceline.agent.logs.masking import SecretMask
from paceline.job.spec import Job


def mask_for(job: Job) -> SecretMask:
    return SecretMask(os.environ.get(name, "") for name in job.secret)
