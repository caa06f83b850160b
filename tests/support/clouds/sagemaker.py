"""SageMaker, S3 and CloudWatch Logs. Each instance has its own /opt/ml and /etc/hosts."""

import json
import os
import re
import time

from support.clouds.service import Node, RefusalError, Service, golden

ROLE = "arn:aws:iam::123456789012:role/placeholder"
_CONTAINER = """set -e
    mount -t tmpfs tmpfs /opt; mkdir /opt/ml; mount --bind "$0" /opt/ml
    mount --bind "$0/hosts" /etc/hosts; exec "$@" """


def check(value, shape, path=""):
    """Against the service model: all that botocore leaves out."""
    size = value if isinstance(value, int) else len(value)
    fits = isinstance(value, bool) or shape.get("min", 0) <= size <= shape.get("max", size)
    fits = fits and value in shape.get("enum", [value])
    if shape["type"] == "string":
        fits = fits and re.fullmatch(shape.get("pattern", "(?s).*"), value)
    elif shape["type"] == "structure":
        fits = set(shape.get("required", ())) <= value.keys() <= shape["members"].keys()
    if not fits:
        raise RefusalError(400, "ValidationException", f"the value at {path} breaks a constraint")
    for key, item in value.items() if isinstance(value, dict) else ():
        if shape["type"] == "map":
            check(key, shape["key"], path)
        check(item, shape.get("value") or shape["members"][key], f"{path}.{key}")
    for item in value if isinstance(value, list) else ():
        check(item, shape["member"], path)


class SageMaker(Service):
    def __init__(self, box, need):
        super().__init__(box, need)
        need(os.geteuid() == 0, "root, for the instances' mounts")
        self.objects, self.jobs, self.forced = {}, {}, {}
        keys = {"AWS_ACCESS_KEY_ID": "TEST", "AWS_SECRET_ACCESS_KEY": os.urandom(20).hex()}
        box.env.update(keys, AWS_ENDPOINT_URL=self.url, AWS_EC2_METADATA_DISABLED="true")
        box.env.update(
            AWS_DEFAULT_REGION="us-east-1", AWS_REQUEST_CHECKSUM_CALCULATION="when_required"
        )
        self.on += ("--on", "sagemaker", "-o", f"role={ROLE}", "-o", "instance_type=ml.m5.xlarge")

    def leftovers(self):
        return [*self.objects, *super().leftovers()]

    def route(self, request):
        if "Credential=TEST/" not in request.headers.get("authorization", ""):
            raise RefusalError(403, "AccessDenied", "not signed")
        if target := request.headers.get("x-amz-target"):
            return target.rpartition(".")[2], [json.loads(request.body)]
        return f"{request.command.title()}Object", [f"s3:/{request.route}"]

    def refusal(self, request, code, message):
        if "x-amz-target" in request.headers:
            return {"__type": code, "message": message}
        return f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()

    def PutObject(self, request, uri):
        if not uri.startswith(("s3://sagemaker-us-east-1-123456789012/", "s3://lab/")):
            raise RefusalError(404, "NoSuchBucket", "The specified bucket does not exist")
        self.objects[uri] = request.body
        return b""

    def DeleteObject(self, request, uri):
        self.objects.pop(uri, None)
        return b""

    def CreateTrainingJob(self, request, body):
        check(body, golden("sagemaker_service_model_limits")["CreateTrainingJob"])
        name = body["TrainingJobName"]
        if name in self.jobs:
            raise RefusalError(400, "ResourceInUse", "Training job names must be unique")
        hosts = sorted(f"algo-{n + 1}" for n in range(body["ResourceConfig"]["InstanceCount"]))
        nodes = [] if self.forced else [self._start(body, host, hosts) for host in hosts]
        self.nodes += nodes
        self.jobs[name] = {"nodes": nodes, "hosts": hosts, "began": time.time()}
        return {"TrainingJobArn": f"arn:aws:sagemaker:us-east-1:123456789012:training-job/{name}"}

    def _start(self, body, host, hosts):
        base = self.box.root / body["TrainingJobName"] / host
        for folder in ("input/config", "model", "output/data", "checkpoints"):
            (base / folder).mkdir(parents=True)
        (base / "hosts").write_text(f"127.0.0.1 localhost {' '.join(hosts)}\n")
        channels = {}
        for channel in body["InputDataConfig"]:
            prefix = channel["DataSource"]["S3DataSource"]["S3Uri"]
            channels[channel["ChannelName"]] = {"TrainingInputMode": "File"}
            for uri in filter(lambda uri, p=prefix: uri.startswith(p), self.objects):
                path = base / "input/data" / channel["ChannelName"] / uri[len(prefix) :].lstrip("/")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self.objects[uri])
        configs = {"inputdataconfig": channels, "hyperparameters": body.get("HyperParameters", {})}
        configs["resourceconfig"] = {"current_host": host, "hosts": hosts}
        for name, config in configs.items():
            (base / f"input/config/{name}.json").write_text(json.dumps(config))
        start = body["AlgorithmSpecification"]["ContainerEntrypoint"]
        env = {**self.node_env, **body.get("Environment", {})}
        env["TRAINING_JOB_NAME"] = body["TrainingJobName"]
        command = ["unshare", "--mount", "sh", "-c", _CONTAINER, base, *start]
        return Node(command, env, "/", self.log, job=body["TrainingJobName"])

    def _job(self, body):
        if body["TrainingJobName"] not in self.jobs:
            raise RefusalError(400, "ValidationException", "Requested resource not found.")
        return self.jobs[body["TrainingJobName"]]

    def DescribeTrainingJob(self, request, body):
        job = self._job(body)
        if self.forced:
            return self.forced
        codes = [node.process.poll() for node in job["nodes"]]
        status = "Stopping" if job.get("stopped") else "InProgress"
        reply = {"SecondaryStatus": "Training", "TrainingStartTime": job["began"]}
        if None not in codes:
            status = "Stopped" if job.get("stopped") else "Failed" if any(codes) else "Completed"
            reply |= {
                "SecondaryStatus": status,
                "TrainingEndTime": job.setdefault("end", time.time()),
            }
            for path in self.box.root.glob(f"{body['TrainingJobName']}/*/output/failure"):
                reply["FailureReason"] = path.read_text()[:1024]
        return {**reply, "TrainingJobStatus": status}

    def StopTrainingJob(self, request, body):
        self._job(body)["stopped"] = True
        for node in self._job(body)["nodes"]:
            node.signal()
        return {}

    def FilterLogEvents(self, request, body):
        if not self.log:
            raise RefusalError(400, "ResourceNotFoundException", "The log group does not exist.")
        job, at = body["logStreamNamePrefix"].removesuffix("/"), int(body.get("nextToken", 0))
        found = self.visible(body["startTime"] / 1000, float("inf"), job=job)
        events = [
            {"eventId": x["id"], "timestamp": int(x["time"] * 1000), "message": x["text"]}
            for x in found[at : at + 50]
        ]
        return {"events": events} | ({"nextToken": str(at + 50)} if found[at + 50 :] else {})
