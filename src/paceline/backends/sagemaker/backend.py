"""Creates the training job with boto3, and follows it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from paceline.backends.base import Finding, Plan, PlanContext
from paceline.backends.cloud import Cloud
from paceline.backends.remote import Observation, UnreachableError
from paceline.backends.sagemaker import cloudwatch
from paceline.job.errors import UsageError, missing_extra

if TYPE_CHECKING:
    from paceline.job.spec import Job

_TIME_TO_APPEAR = 300.0
_FOR_VERSIONS = "s3:ListBucketVersions and s3:DeleteObjectVersion"
_DELETED = Observation("failed", "the job was deleted from SageMaker")
_WAITING = ["Pending", "Starting", "LaunchingMLInstances", "PreparingTrainingStack", "Downloading"]
_WAITING += ["DownloadingTrainingImage", "Interrupted", "Restarting"]
_REMEDIES = {
    "ResourceLimitExceeded": "Ask for more quota, or choose another -o instance_type.",
    "NoSuchBucket": "Create it, or name yours with -o bucket=NAME.",
    "AccessDenied": "docs/sagemaker.md lists the rights that it needs.",
    "KMS": "Check the patch's OutputDataConfig.KmsKeyId, and your right to use that key.",
    "Validation": "Check the -o settings; --dry-run shows the request.",
}


class _RefusedError(UnreachableError):
    def __init__(self, code: str, message: str) -> None:
        remedy = next((text for word, text in _REMEDIES.items() if word in code), "Try again.")
        super().__init__(f"AWS said: {message.rstrip('.')} ({code}). {remedy}")
        self.code = code

    @property
    def is_absence(self) -> bool:
        return "NotFound" in self.code or "resource not found" in str(self).lower()


@contextlib.contextmanager
def _translating() -> Iterator[None]:
    try:
        from botocore import exceptions
    except ImportError:
        raise missing_extra("sagemaker") from None
    try:
        yield
    except exceptions.ClientError as error:
        said = error.response.get("Error", {})
        raise _RefusedError(said.get("Code", "?"), said.get("Message", "")) from None
    except (exceptions.NoCredentialsError, exceptions.ProfileNotFound) as error:
        raise UnreachableError(
            f"{error}.", remedy="Run `aws configure`, or set AWS_PROFILE."
        ) from None
    except exceptions.BotoCoreError as error:
        raise UnreachableError(f"{str(error).rstrip('.')}.") from None


def _session(region: str | None) -> Any:
    try:
        import boto3
    except ImportError:
        raise missing_extra("sagemaker") from None
    with _translating():
        return boto3.Session(region_name=region)


class SageMaker(Cloud):
    def resolve_defaults(self, job: Job, context: PlanContext) -> Job:
        if region := job.option.get("region") or _session(None).region_name:
            return replace(job, option={**job.option, "region": region})
        raise UsageError(
            "no AWS region is set.", remedy="Add -o region=NAME, or set AWS_DEFAULT_REGION."
        )

    def plan(self, job: Job, context: PlanContext) -> Plan:
        from paceline.backends.sagemaker.request import plan

        return plan(job, context)

    def try_out(self, plan: Plan) -> Iterator[Finding]:
        self._describe()
        yield Finding("ok", "access", f"SageMaker answers in {self.handle['region']}")
        self._upload(b"")
        if self._delete_the_upload():
            yield Finding("ok", "bucket", f"you can write to {self._object['Bucket']}")
        else:
            detail = f"{self._object['Bucket']} would keep a job's secrets as a version"
            yield Finding("warning", "bucket", detail, f"Ask for {_FOR_VERSIONS}.")

    def create(self, plan: Plan) -> None:
        try:
            self._upload(plan.payload)
        except BaseException:
            with contextlib.suppress(UsageError):  # it may have arrived, with the secrets in it
                self._delete_the_code()
            raise
        self.update_handle(uploaded=True)
        try:
            self._call("sagemaker", "create_training_job", **plan.requests[0])
        except _RefusedError as error:
            # The name is ours alone, so this is the answer to a retry whose first reply was lost.
            if error.code != "ResourceInUse":
                raise
        text = f"SageMaker job {self.handle['name']} in {self.handle['region']}"
        self.platform_log.note(text)

    def observe(self) -> Observation:
        job = self._describe()
        if job is None and not self._was_deleted():
            raise UnreachableError(
                "SageMaker knows no such job.", remedy="Use the account that made it."
            )
        seen = self._follow(job) if job else self.settled(_DELETED, None)
        if seen.state not in ("pending", "running") and self.handle.get("uploaded"):
            with contextlib.suppress(UnreachableError):
                self._delete_the_code()
        return seen

    def _follow(self, job: dict[str, Any]) -> Observation:
        if not self.handle.get("seen"):
            self.update_handle(seen=True)
        for change in job.get("SecondaryStatusTransitions", []):
            if change["Status"] == "Interrupted":
                self.report("preempted", "the spot instances were taken", str(change["StartTime"]))
        ended = job.get("TrainingEndTime") or job.get("LastModifiedTime")
        finished = ended.timestamp() if ended and job.get("TrainingStartTime") else None
        return self.settled(_meaning(job), finished)

    def _was_deleted(self) -> bool:
        """Another account is told in the same words that there is no such job."""
        age = time.time() - self.folder.handle.stat().st_mtime
        if not (self.handle.get("seen") or age > _TIME_TO_APPEAR):
            return False
        caller: str = self._call("sts", "get_caller_identity")["Account"]
        return caller == self.handle.get("account")

    def messages(self) -> Iterable[tuple[str, str]]:
        """None is left to add, since a listing that breaks off must be stored as far as it got."""
        try:
            search = partial(self._call, "logs", "filter_log_events")
            cloudwatch.copy(self.folder, self.handle["name"], search)
        except _RefusedError as error:
            if not error.is_absence:  # the group is made with the account's first line
                raise
        return ()

    def cancel(self) -> None:
        job = None if self.folder.over.exists() else self._describe()
        if job and job["TrainingJobStatus"] == "InProgress":
            try:
                self._call("sagemaker", "stop_training_job", TrainingJobName=self.handle["name"])
            except _RefusedError:
                if (self._describe() or job)["TrainingJobStatus"] == "InProgress":
                    raise

    def discard(self) -> None:
        """The job's record and its outputs are the user's."""
        if self.handle.get("uploaded"):
            self.cancel()
            self._delete_the_code()

    def _upload(self, data: bytes) -> None:
        encryption = {}
        if key := self.handle.get("kms_key"):
            encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": key}
        try:
            self._call("s3", "put_object", **self._object, **encryption, Body=data)
        except _RefusedError as error:
            if error.code != "AccessDenied" or not self.handle.get("is_bucket_guessed"):
                raise
            raise UnreachableError(
                f"you may not write to the bucket {self.handle['bucket']}, or it belongs to "
                f"another account than {self.handle['account']}.",
                remedy="Name yours with -o bucket=NAME. docs/sagemaker.md lists the rights.",
            ) from None

    def _delete_the_code(self) -> None:
        if not self._delete_the_upload():
            where = "s3://{Bucket}/{Key}".format_map(self._object)
            text = f"a version of {where} stays, with the job's secrets"
            text += f". To delete it, you need {_FOR_VERSIONS}, and no object lock"
            self.platform_log.warn(text, key="upload")
        self.update_handle(uploaded=False)

    def _delete_the_upload(self) -> bool:
        """Return whether it is gone. A bucket with versioning only hides what is deleted."""
        if not self._call("s3", "delete_object", **self._object).get("DeleteMarker"):
            return True
        bucket = self._object
        key = bucket.pop("Key")
        try:
            # A retry of the upload may have made several.
            listed = self._call("s3", "list_object_versions", **bucket, Prefix=key)
            for version in (*listed.get("Versions", ()), *listed.get("DeleteMarkers", ())):
                if version["Key"] == key:
                    self._call(
                        "s3", "delete_object", **self._object, VersionId=version["VersionId"]
                    )
        except _RefusedError:
            return False
        return True

    def _describe(self) -> dict[str, Any] | None:
        try:
            name = self.handle["name"]
            return self._call("sagemaker", "describe_training_job", TrainingJobName=name)
        except _RefusedError as error:
            if error.is_absence:
                return None
            raise

    @property
    def _object(self) -> dict[str, str]:
        found = {"Bucket": self.handle["bucket"], "Key": self.handle["key"]}
        if self.handle.get("is_bucket_guessed"):  # anyone can make a bucket of that name first
            found["ExpectedBucketOwner"] = self.handle["account"]
        return found

    @cached_property
    def _clients(self) -> dict[str, Any]:
        session = _session(self.handle["region"])
        from botocore.config import Config

        retries = {"mode": "standard", "max_attempts": 4}
        config = Config(retries=retries, connect_timeout=10)
        with _translating():
            names = ("s3", "sagemaker", "logs", "sts")
            return {name: session.client(name, config=config) for name in names}

    def _call(self, service: str, operation: str, **arguments: Any) -> dict[str, Any]:
        with _translating():
            return dict(getattr(self._clients[service], operation)(**arguments))


def _meaning(job: dict[str, Any]) -> Observation:
    status, detail = job["TrainingJobStatus"], job.get("SecondaryStatus", "")
    if status == "Completed":
        return Observation("succeeded")
    if status == "Failed":
        return Observation("failed", f"SageMaker said: {job.get('FailureReason', 'Failed')}")
    if status == "Stopped":
        return Observation("stopped", f"SageMaker stopped the job ({detail})")
    if status == "Deleting":  # only one that has ended can be deleted
        return _DELETED
    if status not in ("InProgress", "Stopping"):
        return Observation(
            "running", f"SageMaker's state is {status}, which Paceline does not know"
        )
    said = (job.get("SecondaryStatusTransitions") or [{}])[-1].get("StatusMessage")
    if detail in _WAITING:
        return Observation("pending", f"{detail}: {said}" if said else detail)
    return Observation("running", "" if detail in ("Training", "Stopping") else detail)
