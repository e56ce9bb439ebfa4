from mclog.policies.behavior import FittedBehavior as FittedBehavior
from mclog.policies.behavior import fits_behavior as fits_behavior
