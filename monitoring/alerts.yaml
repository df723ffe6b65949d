# Prometheus alert rules for volready. docs/metrics.md says what to do about each.
# VolreadyDown expects the scrape job to be named "volready".
groups:
  - name: volready
    rules:
      - alert: VolreadyDown
        expr: up{job="volready"} == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "volready on {{ $labels.instance }} does not answer"

      - alert: VolreadyRestarting
        expr: changes(volready_process_start_time_seconds[30m]) >= 3
        labels: { severity: warning }
        annotations:
          summary: "volready on {{ $labels.instance }} keeps restarting"

      - alert: VolreadyJobsFailing
        expr: increase(volready_jobs_total{kind="prepare", outcome="failed"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A volume on {{ $labels.instance }} could not be prepared in full"

      - alert: VolreadyJobSlow
        expr: volready_oldest_job_age_seconds > 1800
        labels: { severity: warning }
        annotations:
          summary: "A job on {{ $labels.instance }} has run for over 30 minutes"

      - alert: VolreadyMountHung
        expr: volready_stuck_opens > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A volume's filesystem on {{ $labels.instance }} does not answer"

      - alert: VolreadyBusy
        expr: rate(volready_api_refusals_total{code="busy"}[5m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "volready on {{ $labels.instance }} keeps turning requests away"

      - alert: VolreadyClaimNearlyFull
        expr: volready_volume_used_bytes{persistentvolumeclaim!=""} / (volready_volume_limit_bytes > 0) > 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The claim {{ $labels.namespace }}/{{ $labels.persistentvolumeclaim }} is {{ $value | humanizePercentage }} full"

      - alert: VolreadyVolumeLimitReached
        expr: volready_volume_limit_reached == 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.path }} on {{ $labels.instance }} has reached its limit of {{ $labels.resource }}"

      - alert: VolreadyUsageStale
        expr: volready_volume_usage_age_seconds > 3600
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "The usage of {{ $labels.path }} on {{ $labels.instance }} is over an hour old"

      - alert: VolreadyTaggingUnfinished
        expr: volready_volumes{state="tagging"} > 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "A volume on {{ $labels.instance }} has waited an hour for its project ID"

      - alert: VolreadyPublishesFailing
        expr: increase(volready_csi_publishes_total{outcome=~"failed-.*|pod-unreadable"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Publishes on {{ $labels.instance }} end as {{ $labels.outcome }}"

      - alert: VolreadyDriverUnavailable
        expr: sum without (method) (rate(volready_csi_calls_total{code="UNAVAILABLE"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The CSI proxy {{ $labels.proxy }} on {{ $labels.instance }} answers UNAVAILABLE"

      - alert: VolreadyNotAttached
        expr: volready_csi_attached == 0 and volready_csi_driver_registered == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "volready on {{ $labels.instance }} is not attached to {{ $labels.driver }}, so kubelet walks"

      - alert: VolreadyDriverNotFound
        expr: max by (driver) (volready_csi_driver_registered) == 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "No node has the CSI driver {{ $labels.driver }} that volready's config names"

      # A driver that is not attached has its own alert.
      - alert: VolreadyStandingAside
        expr: volready_csi_serving == 0 unless volready_csi_attached == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "volready on {{ $labels.instance }} cannot serve the pods of {{ $labels.driver }}"

      # A daemon counts most of them as it starts, before any scrape, and increase() would miss those.
      - alert: VolreadyMissedMounts
        expr: >-
          increase(volready_csi_missed_mounts_total[1h]) > 0
          or volready_csi_missed_mounts_total > 0 and ignoring (driver) time() - volready_process_start_time_seconds < 3600
        labels: { severity: warning }
        annotations:
          summary: "Volumes of {{ $labels.driver }} were mounted on {{ $labels.instance }} while volready was away"

      - alert: VolreadyNriDisconnected
        expr: volready_nri_connected == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "volready on {{ $labels.instance }} is not connected to the container runtime"

      - alert: VolreadyPodWaiting
        expr: volready_pod_waiting_seconds > 600
        labels: { severity: warning }
        annotations:
          summary: "The pod {{ $labels.namespace }}/{{ $labels.pod }} has waited over 10 minutes for a volume"
