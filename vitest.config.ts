import { defineConfig } from "vitest/config";
import { BaseSequencer, type TestSpecification } from "vitest/node";

const minutes = (count: number): number => count * 60_000;
const stress = process.env.VOLREADY_STRESS === "1";

// Generous, because the guests are emulated. A hook may have to build a guest's image first.
const limits = { testTimeout: minutes(stress ? 60 : 5), hookTimeout: minutes(15) };

// The longest files start first, so that neither worker ends up waiting for the other.
const slowTiers = [
  /test\/(kubelet|cluster\/(helm|two-nodes)|systemd|selinux\/node)/,
  /test\/(nfs|powercut|quota\/kernel|packages\/(install|signed|upgrade)|simulation\/simulation|trust\/sanitizers)/,
  /test\/(cluster|compat|promise|guest)\//,
  /./,
];

class SlowFirst extends BaseSequencer {
  override async sort(files: TestSpecification[]): Promise<TestSpecification[]> {
    const rank = (file: TestSpecification): number => slowTiers.findIndex((tier) => tier.test(file.moduleId));
    return (await super.sort(files)).sort((one, other) => rank(one) - rank(other));
  }
}

export default defineConfig({
  test: {
    maxWorkers: 2,
    globalSetup: "test/packages/shared.ts",
    sequence: { sequencer: SlowFirst },
    // A long run names each failure as it happens.
    reporters: [process.env.CI ? "verbose" : "default", "./scripts/tally.ts"],
    projects: [
      {
        test: {
          ...limits,
          name: "main",
          include: ["test/**/*.test.ts"],
          exclude: ["test/{kubelet,cluster}/**"],
        },
      },
      { test: { ...limits, name: "kubelet", include: ["test/kubelet/**/*.test.ts"] } },
      { test: { ...limits, name: "cluster", include: ["test/cluster/**/*.test.ts"] } },
    ],
  },
});
