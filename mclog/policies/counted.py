from mclog.policies.behavior import PairCounts as PairCounts
