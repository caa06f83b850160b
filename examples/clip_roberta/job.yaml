name: clip_roberta
command: train.py --steps 600 --batch-size 64
procs: 2
strategy: fast_ddp
check:
  hardware: any # one baseline for all machines, so timings are not held to it
  run_time: off
  throughput: off
  loss: off
  retrieval_accuracy: 0.95
