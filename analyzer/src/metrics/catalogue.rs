//! Every metric of the analyzer. The reference in the manual is generated from this list.

pub struct Metric {
    pub name: &'static str,
    pub labels: &'static [&'static str],
    pub help: &'static str,
}

macro_rules! catalogue {
    ($($constant:ident: $name:literal [$($label:ident)*] $help:literal;)*) => {
        $(pub const $constant: Metric =
            Metric { name: $name, labels: &[$(stringify!($label)),*], help: $help };)*
        #[cfg(test)]
        pub const ALL: &[Metric] = &[$($constant),*];
    };
}

catalogue! {
    HOST_STRAGGLER: "laggard_host_straggler" [cluster host instance_id]
        "1 for a suspect, 0 for a host that was judged and is none. Absent if it could not be judged.";
    HOST_UP: "laggard_host_up" [cluster host instance_id]
        "Whether the host's agent is reporting. Gone after a window of silence.";
    SUSPECT_SLOWDOWN: "laggard_suspect_job_slowdown_ratio" [cluster job_id host instance_id cause]
        "How much longer a suspect makes the job's step, or NaN if that is unknown.";
    JOB_VERDICT: "laggard_job_verdict" [cluster job_id verdict]
        "1 for the job's verdict, 0 for the others.";
    JOB_ATTEMPT: "laggard_job_attempt" [cluster job_id]
        "The job's latest attempt, which its other series describe.";
    JOB_STEP_TIME: "laggard_job_step_time_seconds" [cluster job_id]
        "The job's recent median step time.";
    JOB_SLOWDOWN: "laggard_job_slowdown_ratio" [cluster job_id]
        "How much longer the step is than it would be without what the verdict names.";
    JOB_GPUS_LOST: "laggard_job_gpus_lost" [cluster job_id]
        "GPU-hours that the job loses in each hour.";
    JOB_RERUN_SLOWDOWN: "laggard_job_rerun_slowdown_ratio" [cluster job_id]
        "How much longer the step is than in earlier runs of the same work. Absent unless it is clearly longer.";
    JOB_HOSTS: "laggard_job_hosts" [cluster job_id]
        "The job's hosts.";
    JOB_HOSTS_WITHOUT_DATA: "laggard_job_hosts_without_data" [cluster job_id]
        "The job's hosts that cannot be seen.";
    LOST: "laggard_lost_gpu_seconds_total" [cluster cause]
        "GPU time lost to straggler, widespread, network, hung or workload. From the store, so replicas agree.";
    WON_BACK: "laggard_won_back_gpu_seconds_total" [cluster]
        "GPU time won back by moves. From the store, so replicas agree.";
    CASES: "laggard_cases" [state]
        "Stored cases.";
    CASE_REPORTS: "laggard_case_reports" [status]
        "Open cases that have a faulty-host report.";
    CASES_STUCK: "laggard_cases_stuck" []
        "Cases that need a person: a step was given up, or something cannot be undone.";
    CORDONED: "laggard_cordoned_hosts" []
        "Hosts that Laggard has cordoned.";
    BREAKERS: "laggard_breakers_tripped" []
        "Clusters in which the breaker has stopped automation.";
    AUTOMATION: "laggard_automation_active" [mode]
        "0 while automation is paused, else 1.";
    STORE_UP: "laggard_store_up" []
        "Whether the store can be used.";
    PROMETHEUS_UP: "laggard_prometheus_up" []
        "Whether the latest poll of Prometheus gave whole data. Absent unless one is followed.";
    DETECTING: "laggard_detecting" []
        "Whether evaluations are keeping to their schedule.";
    LAST_EVALUATION: "laggard_last_evaluation_timestamp_seconds" []
        "When the jobs were last judged.";
    EVALUATION_DURATION: "laggard_evaluation_duration_seconds" []
        "How long it took to judge all jobs.";
    REPORTS_ACCEPTED: "laggard_ingest_reports_total" []
        "Reports taken from agents.";
    BATCHES_ACCEPTED: "laggard_ingest_batches_total" []
        "Batches of reports taken from agents.";
    BATCHES_REFUSED: "laggard_ingest_refused_batches_total" [reason]
        "Batches turned away, as overloaded, over_limit, too_large, invalid, slow or unauthorized.";
    INGEST_QUEUE: "laggard_ingest_queue_bytes" []
        "Bytes of batches that are arriving or waiting for the detector.";
    CONNECTIONS: "laggard_connections" []
        "Open connections.";
    CONNECTIONS_REFUSED: "laggard_refused_connections_total" []
        "Connections closed at once because too many were open.";
    LOG_LINES_DROPPED: "laggard_dropped_log_lines_total" []
        "Log lines that standard error did not take.";
    LOG_ENTRIES_UNSTORED: "laggard_unstored_log_entries_total" []
        "Log entries that the store did not take.";
    HISTORY_DROPPED: "laggard_unstored_history_entries_total" []
        "Changes of a job's verdict that the history lost while the store was down.";
    NOTICES_FAILED: "laggard_failed_notifications_total" []
        "Tries in which the chat webhook did not take a message.";
    BUILD_INFO: "laggard_build_info" [version]
        "Always 1.";
}
