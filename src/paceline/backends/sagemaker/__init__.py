"""SageMaker training jobs, and their container contract on this machine."""
