-- One run, task, trial and winner, in the columns of format 1.
INSERT INTO farm_runs (kernel, strategy, seed, options, host, started_at)
VALUES ('old', 'auto', 7, '{}', 'host', '2026-01-01 00:00:00');
INSERT INTO farm_tasks (key, kernel, version, target, shape, device, device_kind, arch, driver, toolchain, limits, spec,
                        last_run_id)
VALUES ('key', 'old', 'v', 'c', '{"N": 8}', 'CPU', 'cpu', 'x86_64', '', 'gcc', '{}', '{}', 1);
INSERT INTO farm_trials (uid, run_id, task_id, config, transforms, purpose, status, evidence, time_ms, samples_ms,
                         resources, conditions, created_at)
VALUES ('uid', 1, 1, '{"X": 1}', '[]', 'search', 'ok', 'measured', 2.5, '[2.5]', '{}', '{}', '2026-01-01 00:00:01');
INSERT INTO farm_winners (task_id, trial_id, build) VALUES (1, 1, '{}');
