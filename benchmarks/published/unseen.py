"""Jobs on other packages, each written before it was known whether it would compile."""

import numpy as np


def walk(steps, width):
    return np.random.randn(steps, width).cumsum(0)


def job_pykalman_online():
    from pykalman import KalmanFilter

    kf = KalmanFilter(transition_matrices=[[1, 1], [0, 1]], observation_matrices=[[1.0, 0.0]])

    def follow(readings):
        mean, covariance = np.zeros(2), np.eye(2)
        for reading in readings:
            mean, covariance = kf.filter_update(mean, covariance, reading)
        return np.asarray(mean), covariance

    return follow, (walk(50, 1),)


def job_simdkalman_steps():
    from simdkalman import primitives

    move, sense = np.array([[1.0, 1.0], [0.0, 1.0]]), np.array([[1.0, 0.0]])

    def follow(readings):
        mean, covariance = np.zeros((8, 2, 1)), np.tile(np.eye(2), (8, 1, 1))
        for reading in readings:
            mean, covariance = primitives.predict(mean, covariance, move, 0.1 * np.eye(2))
            mean, covariance = primitives.update(
                mean, covariance, sense, np.eye(1), reading.reshape(8, 1, 1)
            )
        return mean, covariance

    return follow, (walk(200, 8),)


def job_euler_round_trips():
    from transforms3d.euler import euler2mat, mat2euler

    def compose(angles):
        total = np.eye(3)
        for roll, pitch, yaw in angles:
            total = total @ euler2mat(roll, pitch, yaw)
        return mat2euler(total)

    return compose, (np.random.randn(300, 3),)


def job_quaternion_chain():
    from transforms3d.quaternions import axangle2quat, qmult, rotate_vector

    def trace_out(axes):
        q, tips = np.array([1.0, 0.0, 0.0, 0.0]), []
        for axis in axes:
            q = qmult(q, axangle2quat(axis, 0.1))
            tips.append(rotate_vector([1.0, 0.0, 0.0], q))
        return np.array(tips)

    return trace_out, (np.random.randn(200, 3),)


def job_gyro_integration():
    from pyquaternion import Quaternion

    def integrate(rates):
        q = Quaternion()
        for rate in rates:
            q.integrate(rate, 0.01)
        return q.rotation_matrix

    return integrate, (np.random.randn(200, 3),)


def job_geodetic_round_trip():
    import pymap3d

    def there_and_back(latitude, longitude, height):
        return pymap3d.ecef2geodetic(*pymap3d.geodetic2ecef(latitude, longitude, height))

    return there_and_back, tuple(np.random.uniform(1, 80, (3, 1000)))


def job_utm_projection():
    import utm

    def project(latitude, longitude):
        return utm.from_latlon(latitude, longitude, 32, "U")[:2]

    return project, (np.random.uniform(48, 55, 1000), np.random.uniform(6, 12, 1000))


def job_route_length():
    from haversine import haversine

    def length(route):
        return sum(haversine(route[i], route[i + 1]) for i in range(len(route) - 1))

    return length, (np.random.uniform(-60, 60, (500, 2)),)


def job_frechet_distance():
    from similaritymeasures import frechet_dist

    return frechet_dist, (walk(60, 2), walk(70, 2))


def job_loan_schedule():
    import numpy_financial as npf

    def schedule(rate):
        periods = np.arange(1, 361)
        return npf.ipmt(rate, periods, 360, 1e5), npf.pmt(rate, 360, 1e5), npf.npv(rate, periods)

    return schedule, (np.array(0.004),)


def job_one_euro_filter():
    from OneEuroFilter import OneEuroFilter

    smooth = OneEuroFilter(freq=120, mincutoff=1.0, beta=0.1, dcutoff=1.0)
    return lambda signal: np.array([smooth(value) for value in signal]), (walk(500, 1)[:, 0],)


def job_inverse_kinematics():
    import modern_robotics as mr

    screws = np.array([[0, 0, 1, 0, 2, 0], [0, 0, 1, 0, 1, 0]], float).T
    home = np.eye(4) + np.eye(4, k=3) * 2
    goal = mr.FKinBody(home, screws, [0.5, 1.2])
    return lambda guess: mr.IKinBody(screws, home, goal, guess, 1e-9, 1e-9), (np.array([0.1, 0.5]),)


def job_value_iteration():
    from mdptoolbox import example, mdp

    solver = mdp.ValueIteration(*example.forest(S=30), 0.95)

    def sweep(values):
        for _ in range(200):
            policy, values = solver._bellmanOperator(values)
        return policy, values

    return sweep, (np.zeros(30),)


def job_spectrum_baseline():
    from peakutils import baseline

    return baseline, (np.abs(walk(400, 1)[:, 0]) + 1,)


def job_rescaled_range():
    from hurst import compute_Hc

    return lambda series: compute_Hc(series)[:2], (walk(200, 1)[:, 0],)


def job_adaline_training():
    from mlxtend.classifier import Adaline

    x = np.random.randn(100, 2)
    model = Adaline(epochs=40, eta=0.001, minibatches=None, random_seed=1)
    return lambda x, y: model.fit(x, y).predict(x), (x, (x[:, 0] > x[:, 1]).astype(int))
