"""Jobs that dy2st was developed against. Each sets itself up, and gives a function and its args."""

import numpy as np


def track(steps):
    return np.arange(steps) * 0.5 + np.random.randn(steps)


def noisy_system(steps):
    x = np.random.randn(steps, 4)
    return x @ [2.0, 0.1, -4.0, 0.5] + 0.1 * np.random.randn(steps), x


def job_kalman_filter():
    from filterpy.kalman import KalmanFilter

    kf = KalmanFilter(dim_x=2, dim_z=1)
    kf.F, kf.H = np.array([[1.0, 1.0], [0.0, 1.0]]), np.array([[1.0, 0.0]])

    def follow(readings):
        path = []
        for reading in readings:
            kf.predict()
            kf.update(reading)
            path.append(kf.x[0, 0])
        return np.array(path), kf.P

    return follow, (track(200),)


def job_unscented_filter():
    from filterpy.kalman import MerweScaledSigmaPoints, UnscentedKalmanFilter

    points = MerweScaledSigmaPoints(2, alpha=0.3, beta=2.0, kappa=1.0)
    ukf = UnscentedKalmanFilter(
        2, 1, 1.0, lambda x: x[:1], lambda x, dt: np.array([x[0] + dt * x[1], x[1]]), points
    )

    def follow(readings):
        for reading in readings:
            ukf.predict()
            ukf.update(reading)
        return ukf.x, ukf.P

    return follow, (track(100)[:, None],)


def job_gh_filter():
    from filterpy.gh import GHFilter

    return GHFilter(x=0.0, dx=0.5, dt=1.0, g=0.6, h=0.1).batch_filter, (track(500),)


def job_particle_resampling():
    from filterpy.monte_carlo import systematic_resample

    weights = np.random.rand(2000)
    return systematic_resample, (weights / weights.sum(),)


def job_cart_pole_episode():
    from gymnasium.envs.classic_control import CartPoleEnv

    env = CartPoleEnv()
    env.reset(seed=0)

    def episode(policy):
        observation, _ = env.reset()
        total = 0.0
        for _ in range(300):
            observation, reward, over, _, _ = env.step(int(observation @ policy > 0))
            total += reward
            if over:
                break
        return total, observation

    return episode, (np.array([0.1, 0.5, 3.0, 1.0], np.float32),)


def job_pendulum_rollout():
    from gymnasium.envs.classic_control import PendulumEnv

    env = PendulumEnv()
    env.reset(seed=0)

    def rollout(torques):
        return sum(env.step(torque)[1] for torque in torques)

    return rollout, (np.random.randn(100, 1),)


def job_rls_filter():
    import padasip

    return padasip.filters.FilterRLS(4, mu=0.99, w="zeros").run, noisy_system(500)


def job_nlms_filter():
    import padasip

    return padasip.filters.FilterNLMS(4, mu=0.5, w="zeros").run, noisy_system(1000)


def job_attitude_madgwick():
    from ahrs.filters import Madgwick

    madgwick = Madgwick()

    def orient(gyro, acceleration):
        q = np.array([1.0, 0.0, 0.0, 0.0])
        for g, a in zip(gyro, acceleration, strict=True):
            q = madgwick.updateIMU(q, g, a)
        return np.array(q)

    return orient, (np.random.randn(100, 3) * 0.1, np.random.randn(100, 3) * 0.1 + [0, 0, 9.8])


def job_stochastic_heun():
    import sdeint

    times = np.linspace(0, 1, 501)

    def integrate(start, noise):
        return sdeint.stratHeun(lambda y, t: -y, lambda y, t: 0.2 * np.diag(y), start, times, noise)

    return integrate, (np.ones(2), np.random.randn(500, 2) * 0.04)


def job_time_warping():
    from dtw import dtw

    def distance(a, b):
        total, _, _, (rows, columns) = dtw(a, b, lambda p, q: abs(p - q))
        return total, rows, columns

    return distance, (np.random.randn(40), np.random.randn(50))


def job_pid_control():
    from simple_pid import PID

    pid = PID(2.0, 0.5, 0.05, setpoint=1.0, sample_time=None, output_limits=(-1, 1))

    def regulate(disturbances):
        level = 0.0
        for disturbance in disturbances:
            level += 0.1 * pid(level, dt=0.1) + disturbance
        return level

    return regulate, (np.random.randn(500) * 0.01,)


def job_evolution_strategy():
    from cmaes import SepCMA

    optimizer = SepCMA(np.ones(6), 0.5, seed=0)

    def search(target):
        for _ in range(20):
            points = [optimizer.ask() for _ in range(optimizer.population_size)]
            optimizer.tell([(x, float(((x - target) ** 2).sum())) for x in points])
        return optimizer.mean

    return search, (np.arange(6.0),)


def job_easing_curves():
    import pytweening

    def ease(positions):
        return np.array(
            [pytweening.easeOutBounce(p) + pytweening.easeInOutElastic(p) for p in positions]
        )

    return ease, (np.random.rand(1000),)
