"""Learn handwritten digits with TensorFlow's MultiWorkerMirroredStrategy.

It has a loop of its own, since `fit` in Keras 3 does not work with this strategy.
"""

import hashlib

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

BATCH_SIZE = 128

strategy = tf.distribute.MultiWorkerMirroredStrategy()
is_chief = not strategy.cluster_resolver.task_id

images, digits = load_digits(return_X_y=True)
images, test = np.float32(images / 16), np.arange(len(digits)) % 5 == 0


def shard(context):
    data = tf.data.Dataset.from_tensor_slices((images[~test], digits[~test]))
    data = data.shard(context.num_input_pipelines, context.input_pipeline_id)
    return data.shuffle(2000, seed=0).repeat().batch(context.get_per_replica_batch_size(BATCH_SIZE))


tf.keras.utils.set_random_seed(0)
with strategy.scope():
    layers = [tf.keras.layers.Dense(128, "relu"), tf.keras.layers.Dense(10)]
    model = tf.keras.Sequential([tf.keras.Input([64]), *layers])
    optimizer = tf.keras.optimizers.Adam(0.01)


def replica_step(inputs, targets):
    with tf.GradientTape() as tape:
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, model(inputs))
        loss = tf.nn.compute_average_loss(losses)
    variables = model.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
    return loss


@tf.function
def step(batches):
    return strategy.reduce("SUM", strategy.run(replica_step, next(batches)), axis=None)


@tf.function
def barrier():
    return strategy.reduce("SUM", strategy.run(tf.zeros, [()]), axis=None)


batches = iter(strategy.distribute_datasets_from_function(shard))
for count in range(1, 301):
    loss = step(batches)
    if is_chief and count % 30 == 0:
        print(f"step {count} on {strategy.num_replicas_in_sync} replicas, loss {loss:.4f}")

if is_chief:
    print(f"held-out accuracy {np.mean(np.argmax(model(images[test]), 1) == digits[test]):.4f}")
print("weights", hashlib.sha256(b"".join(map(bytes, model.get_weights()))).hexdigest()[:16])
barrier()  # no worker may leave while another still needs it
