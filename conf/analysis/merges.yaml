# @package callbacks.survey
# Add it with +analysis=merges. It writes merges.parquet.
_target_: regrow.tasks.merge_survey.MergeSurvey
angles: [0, 2, 4.7, 8.6, 12, 17, 20, 23, 26, 30, 32, 36, 40, 45]
shares: [1, 0.9, 0.75, 0.6, 0.45, 0.3, 0.2, 0.1]
budgets: [0.0001, 0.001, 0.01]
