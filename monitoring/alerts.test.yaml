# promtool test rules monitoring/alerts.test.yaml
# Each alert is shown quiet at one moment, and firing at another.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - series: 'up{job="volready", instance="n1"}'
        values: 1x9 0x20
    alert_rule_test:
      - { alertname: VolreadyDown, eval_time: 12m, exp_alerts: [] }
      - alertname: VolreadyDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: critical, instance: n1, job: volready }
            exp_annotations: { summary: "volready on n1 does not answer" }

  - interval: 1m
    input_series:
      - series: 'volready_process_start_time_seconds{instance="n1"}'
        values: 1 1 2 2 3 3 4 4
    alert_rule_test:
      - { alertname: VolreadyRestarting, eval_time: 5m, exp_alerts: [] }
      - alertname: VolreadyRestarting
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, instance: n1 }
            exp_annotations: { summary: "volready on n1 keeps restarting" }

  - interval: 1m
    input_series:
      - series: 'volready_jobs_total{instance="n1", kind="prepare", outcome="failed"}'
        values: 0x5 1x30
    alert_rule_test:
      - { alertname: VolreadyJobsFailing, eval_time: 25m, exp_alerts: [] }
      - alertname: VolreadyJobsFailing
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning, instance: n1, kind: prepare, outcome: failed }
            exp_annotations: { summary: "A volume on n1 could not be prepared in full" }

  - interval: 1m
    input_series:
      - series: 'volready_oldest_job_age_seconds{instance="n1"}'
        values: 0+60x40
    alert_rule_test:
      - { alertname: VolreadyJobSlow, eval_time: 29m, exp_alerts: [] }
      - alertname: VolreadyJobSlow
        eval_time: 32m
        exp_alerts:
          - exp_labels: { severity: warning, instance: n1 }
            exp_annotations: { summary: "A job on n1 has run for over 30 minutes" }

  - interval: 1m
    input_series:
      - series: 'volready_stuck_opens{instance="n1"}'
        values: 0 1 1 0 2x20
    alert_rule_test:
      - { alertname: VolreadyMountHung, eval_time: 6m, exp_alerts: [] }
      - alertname: VolreadyMountHung
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: n1 }
            exp_annotations: { summary: "A volume's filesystem on n1 does not answer" }

  - interval: 1m
    input_series:
      - series: 'volready_api_refusals_total{instance="n1", code="busy"}'
        values: 0+3x30
    alert_rule_test:
      - { alertname: VolreadyBusy, eval_time: 10m, exp_alerts: [] }
      - alertname: VolreadyBusy
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, instance: n1, code: busy }
            exp_annotations: { summary: "volready on n1 keeps turning requests away" }

  - interval: 1m
    input_series:
      - series: 'volready_volume_used_bytes{namespace="shop", persistentvolumeclaim="data"}'
        values: 89x9 95x10
      - series: 'volready_volume_limit_bytes{namespace="shop", persistentvolumeclaim="data"}'
        values: 100x20
      - series: 'volready_volume_used_bytes{namespace="shop", persistentvolumeclaim="unlimited"}'
        values: 95x20
      - series: 'volready_volume_used_bytes{namespace="shop", name="scratch"}'
        values: 95x20
      - series: 'volready_volume_limit_bytes{namespace="shop", name="scratch"}'
        values: 100x20
    alert_rule_test:
      - { alertname: VolreadyClaimNearlyFull, eval_time: 12m, exp_alerts: [] }
      - alertname: VolreadyClaimNearlyFull
        eval_time: 18m
        exp_alerts:
          - exp_labels: { severity: warning, namespace: shop, persistentvolumeclaim: data }
            exp_annotations: { summary: "The claim shop/data is 95% full" }

  - interval: 1m
    input_series:
      - series: 'volready_volume_limit_reached{instance="n1", path="/v", resource="bytes"}'
        values: 0 0 1 1
    alert_rule_test:
      - { alertname: VolreadyVolumeLimitReached, eval_time: 1m, exp_alerts: [] }
      - alertname: VolreadyVolumeLimitReached
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: warning, instance: n1, path: /v, resource: bytes }
            exp_annotations: { summary: "/v on n1 has reached its limit of bytes" }

  - interval: 1m
    input_series:
      - series: 'volready_volume_usage_age_seconds{instance="n1", path="/v"}'
        values: 0+60x90
    alert_rule_test:
      - { alertname: VolreadyUsageStale, eval_time: 70m, exp_alerts: [] }
      - alertname: VolreadyUsageStale
        eval_time: 80m
        exp_alerts:
          - exp_labels: { severity: info, instance: n1, path: /v }
            exp_annotations: { summary: "The usage of /v on n1 is over an hour old" }

  - interval: 1m
    input_series:
      - series: 'volready_volumes{instance="n1", state="tagging"}'
        values: 1x70
    alert_rule_test:
      - { alertname: VolreadyTaggingUnfinished, eval_time: 50m, exp_alerts: [] }
      - alertname: VolreadyTaggingUnfinished
        eval_time: 65m
        exp_alerts:
          - exp_labels: { severity: warning, instance: n1, state: tagging }
            exp_annotations: { summary: "A volume on n1 has waited an hour for its project ID" }

  - interval: 1m
    input_series:
      - series: 'volready_csi_publishes_total{instance="n1", outcome="failed-continued"}'
        values: 0x5 1x30
    alert_rule_test:
      - { alertname: VolreadyPublishesFailing, eval_time: 4m, exp_alerts: [] }
      - alertname: VolreadyPublishesFailing
        eval_time: 8m
        exp_alerts:
          - exp_labels: { severity: warning, instance: n1, outcome: failed-continued }
            exp_annotations: { summary: "Publishes on n1 end as failed-continued" }

  - interval: 1m
    input_series:
      - series: 'volready_csi_calls_total{instance="n1", proxy="/p", method="Probe", code="UNAVAILABLE"}'
        values: 0+1x30
    alert_rule_test:
      - { alertname: VolreadyDriverUnavailable, eval_time: 8m, exp_alerts: [] }
      - alertname: VolreadyDriverUnavailable
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: n1, proxy: /p, code: UNAVAILABLE }
            exp_annotations: { summary: "The CSI proxy /p on n1 answers UNAVAILABLE" }

  # n2 does not run the driver, which is no fault.
  - interval: 1m
    input_series:
      - series: 'volready_csi_attached{instance="n1", driver="disk"}'
        values: 1x9 0x40
      - series: 'volready_csi_driver_registered{instance="n1", driver="disk"}'
        values: 1x50
      - series: 'volready_csi_attached{instance="n2", driver="disk"}'
        values: 0x50
      - series: 'volready_csi_driver_registered{instance="n2", driver="disk"}'
        values: 0x50
      - series: 'volready_csi_driver_registered{instance="n1", driver="dsik"}'
        values: 0x50
    alert_rule_test:
      - { alertname: VolreadyNotAttached, eval_time: 12m, exp_alerts: [] }
      - alertname: VolreadyNotAttached
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, instance: n1, driver: disk }
            exp_annotations: { summary: "volready on n1 is not attached to disk, so kubelet walks" }
      - { alertname: VolreadyDriverNotFound, eval_time: 20m, exp_alerts: [] }
      - alertname: VolreadyDriverNotFound
        eval_time: 35m
        exp_alerts:
          - exp_labels: { severity: warning, driver: dsik }
            exp_annotations: { summary: "No node has the CSI driver dsik that volready's config names" }

  # n2 is not attached, and n3 names its driver's socket, so it has no gauge for that.
  - interval: 1m
    input_series:
      - series: 'volready_csi_serving{instance="n1", driver="disk"}'
        values: 1x9 0x20
      - series: 'volready_csi_attached{instance="n1", driver="disk"}'
        values: 1x30
      - series: 'volready_csi_serving{instance="n2", driver="disk"}'
        values: 0x30
      - series: 'volready_csi_attached{instance="n2", driver="disk"}'
        values: 0x30
      - series: 'volready_csi_serving{instance="n3", driver="/p"}'
        values: 1x9 0x20
    alert_rule_test:
      - { alertname: VolreadyStandingAside, eval_time: 12m, exp_alerts: [] }
      - alertname: VolreadyStandingAside
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, instance: n1, driver: disk }
            exp_annotations: { summary: "volready on n1 cannot serve the pods of disk" }
          - exp_labels: { severity: warning, instance: n3, driver: /p }
            exp_annotations: { summary: "volready on n3 cannot serve the pods of /p" }

  - interval: 1m
    input_series:
      - series: 'volready_nri_connected{instance="n1"}'
        values: 1x9 0x20
    alert_rule_test:
      - { alertname: VolreadyNriDisconnected, eval_time: 12m, exp_alerts: [] }
      - alertname: VolreadyNriDisconnected
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, instance: n1 }
            exp_annotations: { summary: "volready on n1 is not connected to the container runtime" }

  - interval: 1m
    input_series:
      - series: 'volready_pod_waiting_seconds{instance="n1", namespace="shop", pod="db-0"}'
        values: 0+60x15
    alert_rule_test:
      - { alertname: VolreadyPodWaiting, eval_time: 9m, exp_alerts: [] }
      - alertname: VolreadyPodWaiting
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, instance: n1, namespace: shop, pod: db-0 }
            exp_annotations: { summary: "The pod shop/db-0 has waited over 10 minutes for a volume" }

  # n1 counts its mounts before the first scrape, n2 counts one much later, and n3 counts none.
  - interval: 1m
    input_series:
      - series: 'volready_csi_missed_mounts_total{instance="n1", driver="disk"}'
        values: 2x150
      - series: 'volready_csi_missed_mounts_total{instance="n2", driver="disk"}'
        values: 0x99 1x50
      - series: 'volready_csi_missed_mounts_total{instance="n3", driver="disk"}'
        values: 0x150
      - series: 'volready_process_start_time_seconds{instance="n1"}'
        values: 0x150
      - series: 'volready_process_start_time_seconds{instance="n3"}'
        values: 0x150
    alert_rule_test:
      - alertname: VolreadyMissedMounts
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, instance: n1, driver: disk }
            exp_annotations: { summary: "Volumes of disk were mounted on n1 while volready was away" }
      - alertname: VolreadyMissedMounts
        eval_time: 105m
        exp_alerts:
          - exp_labels: { severity: warning, instance: n2, driver: disk }
            exp_annotations: { summary: "Volumes of disk were mounted on n2 while volready was away" }
