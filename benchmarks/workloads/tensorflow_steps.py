import tensorflow as tf

from step_log import repeat

strategy = tf.distribute.MultiWorkerMirroredStrategy()
reduce = tf.function(lambda: strategy.reduce("SUM", strategy.run(tf.ones, [(256, 256)]), axis=None))


@repeat
def step():
    reduce().numpy()
    return strategy.cluster_resolver.task_id
