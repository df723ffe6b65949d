import { version } from "../package.ts";
import type { MetricRegistry } from "../platform/host/metrics.ts";
import { linesLost } from "./log.ts";

/** The few facts about the process that matter. prom-client's defaults would sample the event loop all day. */
export function watchProcess(registry: MetricRegistry): void {
  registry.gauges(
    "volready_build_info",
    "Always 1; the labels name the versions.",
    ["version", "node"],
    () => [[{ version, node: process.versions.node }, 1]],
  );
  registry.gauge(
    "volready_process_start_time_seconds",
    "When the daemon started, in seconds since 1970.",
    () => Math.round(performance.timeOrigin) / 1000,
  );
  registry.gauge(
    "volready_process_resident_memory_bytes",
    "Resident memory of the daemon.",
    process.memoryUsage.rss,
  );
  registry.total(
    "volready_log_lines_lost_total",
    "Log lines that were dropped, because the log was not read or could not be written.",
    linesLost,
  );
  registry.total(
    "volready_process_cpu_seconds_total",
    "User and system time of the daemon, its walks included.",
    cpuSeconds,
  );
}

function cpuSeconds(): number {
  const { user, system } = process.cpuUsage();
  return (user + system) / 1e6;
}
