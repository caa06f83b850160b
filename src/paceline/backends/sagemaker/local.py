"""`sagemaker-local`: a local run whose nodes each have SageMaker's folders and variables."""

from __future__ import annotations

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from paceline.agent.formats.revision import Revision
from paceline.agent.platforms import sagemaker
from paceline.agent.system import devices
from paceline.backends import cloud, planning, revising
from paceline.backends.base import JobLoader, Plan, PlanContext
from paceline.backends.known_settings import SETTINGS
from paceline.backends.local import Local
from paceline.job.errors import UsageError, quote
from paceline.job.files import write_json

if TYPE_CHECKING:
    from paceline.job.spec import Job

_CHANNEL = {
    "TrainingInputMode": "File",
    "S3DistributionType": "FullyReplicated",
    "RecordWrapperType": "None",
}


class SageMakerLocal(Local):
    keeps_outputs = False

    def plan(self, job: Job, context: PlanContext) -> Plan:
        from paceline.backends import local_plan
        from paceline.backends.sagemaker import request

        planning.check_options(job, context, SETTINGS["sagemaker-local"])
        planning.refuse_a_hold(job, context)
        if job.nodes.min < job.nodes.max:
            raise UsageError(
                "SageMaker cannot run a range of nodes.",
                context.origins["nodes"],
                remedy="Give one number of nodes.",
            )
        sources = {}
        for name, (source, _) in request.channels(job, context).items():
            sources[name] = os.path.abspath(os.path.expanduser(source))
            if not os.path.isdir(sources[name]):
                problem = f"{quote(source)} is not a folder."
                raise UsageError(problem, context.origins["mount"], remedy="Give a local one.")
        hyperparameters = request.hyperparameters(job, context)
        job = replace(request.with_arguments(job, context), option={}, mount=())
        nodes = local_plan.plan(job, context, self._folder)
        code = planning.gather(job, context)
        workdir = str(self._folder.path / code.workdir) if code.workdir else os.getcwd()
        hosts = sorted(f"algo-{number + 1}" for number in range(len(nodes)))
        results, requests, configs = nodes[0].output_dir, [], {}
        pack = [
            sys.executable,
            "-m",
            "paceline.backends.sagemaker.pack",
            str(self._folder),
            results,
        ]
        for host, agent_config in zip(hosts, nodes, strict=True):
            base = self._folder.sagemaker_hosts / host
            resources = {"current_host": host, "hosts": hosts, "network_interface_name": "lo"}
            channels = dict.fromkeys(sources, _CHANNEL)
            configs[base] = config = sagemaker.Config(resources, channels, hyperparameters)
            gpus = len(devices.visible({**os.environ, **agent_config.env}).ids)
            name = planning.object_name(job, context)
            env = sagemaker.variables(config, str(base), workdir, code.command, gpus, name)
            env |= {"SAGEMAKER_BASE_DIR": str(base), "TRAINING_JOB_NAME": name, **agent_config.env}
            epilogue = pack if host == hosts[0] else []
            own = agent_config._replace(name=host, command=code.command, env=env, epilogue=epilogue)
            requests.append(own.to_json())
        warnings = [
            f"there is no container, so the script must take the path of {x} from "
            f"SM_CHANNEL_{x.upper()}"
            for x in sources
        ]
        facts = revising.inherited(code, context, self._folder)
        payload = (code, workdir, configs, sources)
        return Plan(requests, results, "", warnings, facts, payload, secrets=job.secret_values)

    def revise(self, revision: Revision, load_job: JobLoader) -> None:
        raise cloud.still_going(self._folder.id)

    def submit(self, plan: Plan, attached: bool) -> None:
        code, self._workdir, configs, sources = plan.payload
        write_json(self._folder.handle, {"format": 1, **plan.facts})
        revising.remember(self._folder, code.digests())
        revising.copy_to_the_shared_disk(code, self._folder)
        for base, config in configs.items():
            for name in ("input/config", "input/data", "model", "output/data"):
                Path(base, name).mkdir(parents=True)
            for name, contents in config._asdict().items():
                Path(base, "input/config", f"{name}.json").write_text(json.dumps(contents))
            for name, source in sources.items():
                Path(base, "input/data", name).symlink_to(source)
        super().submit(plan, attached)
