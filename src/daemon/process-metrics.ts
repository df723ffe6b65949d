import { Counter, Gauge, type Registry } from "prom-client";
import { version } from "../package.ts";
import { linesLost } from "./log.ts";

/** The few facts about the process that matter. prom-client's defaults would sample the event loop all day. */
export function watchProcess(registry: Registry): void {
  const registers = [registry];
  new Gauge({
    name: "volready_build_info",
    help: "Always 1; the labels name the versions.",
    labelNames: ["version", "node"],
    registers,
  }).set({ version, node: process.versions.node }, 1);
  new Gauge({
    name: "volready_process_start_time_seconds",
    help: "When the daemon started, in seconds since 1970.",
    registers,
  }).set(Math.round(performance.timeOrigin) / 1000);
  new Gauge({
    name: "volready_process_resident_memory_bytes",
    help: "Resident memory of the daemon.",
    registers,
    collect() {
      this.set(process.memoryUsage.rss());
    },
  });
  new Counter({
    name: "volready_log_lines_lost_total",
    help: "Log lines that were dropped, because the log was not read or could not be written.",
    registers,
    collect() {
      this.reset();
      this.inc(linesLost());
    },
  });
  new Counter({
    name: "volready_process_cpu_seconds_total",
    help: "User and system time of the daemon, its walks included.",
    registers,
    collect() {
      const { user, system } = process.cpuUsage();
      this.reset();
      this.inc((user + system) / 1e6);
    },
  });
}
