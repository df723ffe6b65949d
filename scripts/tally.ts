// Ends a test run with why tests were skipped and one plain line of totals. In CI, a skip fails the run.
import { appendFileSync } from "node:fs";
import type { Reporter, TestModule } from "vitest/node";

export default class Tally implements Reporter {
  onTestRunEnd(modules: readonly TestModule[], errors: readonly unknown[]): void {
    const counts = { passed: 0, failed: errors.length, skipped: 0, pending: 0 };
    const reasons = new Map<string, number>();
    for (const module of modules) {
      const failedBefore = counts.failed;
      for (const test of module.children.allTests()) {
        const result = test.result();
        counts[result.state]++;
        if (result.state === "skipped" && result.note) {
          reasons.set(result.note, (reasons.get(result.note) ?? 0) + 1);
        }
      }
      // A file can also fail in a hook or an import, outside any test.
      if (module.state() === "failed" && counts.failed === failedBefore) counts.failed++;
    }
    for (const [reason, count] of reasons) console.log(`${count} skipped: ${reason}`);
    if (process.env.CI === "true" && counts.skipped > 0) {
      console.log("With CI=true, a skipped test is a failure.");
      counts.failed += counts.skipped;
      counts.skipped = 0;
      process.exitCode = 1;
    }

    const line = `${counts.passed} passed, ${counts.failed} failed`;
    console.log(counts.skipped > 0 ? `${line}, ${counts.skipped} skipped` : line);
    if (process.env.VOLREADY_TALLY) appendFileSync(process.env.VOLREADY_TALLY, `${line}\n`);
  }
}
