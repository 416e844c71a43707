"""Models whose weights are behind a mask, or a stopped or custom gradient. Square, so a transpose fits."""

from tests.tf.models import normal, tf, traced

X = normal(3, 4, 4)


def straight_through(w):
    return w + tf.stop_gradient(tf.round(w * 4) / 4 - w)


@tf.custom_gradient
def signs(w):
    return tf.sign(w), lambda dy: dy * tf.cast(tf.abs(w) <= 1, dy.dtype)


@tf.custom_gradient
def binary(w):
    return tf.cast(w > 0, w.dtype), lambda dy: dy


@tf.custom_gradient
def opposed(w):
    return tf.identity(w), lambda dy: -dy


@tf.custom_gradient
def clipped(w):
    return w * 2, lambda dy: tf.clip_by_value(dy, -0.1, 0.1)


def recurrent(x, w, b):
    def step(state, x):
        z = tf.concat([x, state[0]], 1) @ straight_through(tf.reshape(w, [4, 4]))
        i, f, g, o = tf.split(z + b, 4, 1)
        c = tf.sigmoid(f) * state[1] + tf.sigmoid(i) * tf.tanh(g)
        return tf.sigmoid(o) * tf.tanh(c), c

    return tf.scan(step, x[..., :3], (x[0, :, :1], x[0, :, 1:2]))[0]


USES = {
    "straight_through": lambda x, w, b: x @ straight_through(w) + straight_through(b),
    "stopped": lambda x, w, b: x @ tf.stop_gradient(w) + tf.stop_gradient(b),
    "stopped_form": lambda x, w, b: x @ tf.stop_gradient(w * w) + b,
    "stopped_and_not": lambda x, w, b: tf.tanh(x @ tf.stop_gradient(w)) @ w,
    "opposed_and_not": lambda x, w, b: tf.tanh(x @ opposed(w)) @ w,
    "tied": lambda x, w, b: tf.tanh(x @ straight_through(w)) @ tf.transpose(straight_through(w)),
    "signs": lambda x, w, b: x @ signs(w) + b,
    "binary": lambda x, w, b: x @ binary(w) + b,
    "magnitude_mask": lambda x, w, b: x @ tf.where(tf.abs(w) > 0.5, w, 0.0) + b,
    "refused": lambda x, w, b: x @ clipped(w) + b,
    "convolution": lambda x, w, b: tf.nn.conv1d(x, straight_through(w)[None], 1, "SAME") + b,
    "recurrent": recurrent,
}


def model_of(name):
    """The function and its variables."""
    weights = tf.Variable(normal(4, 4, seed=1), name="w"), tf.Variable(normal(4, seed=2), name="b")
    return traced(lambda x: USES[name](x, *weights), X), weights
