import { defineConfig } from "vitest/config";

const minutes = (count: number): number => count * 60_000;
const stress = process.env.VOLREADY_STRESS === "1";

// Generous, because the guests are emulated. A hook may have to build a guest's image first.
const limits = { testTimeout: minutes(stress ? 60 : 5), hookTimeout: minutes(15) };

export default defineConfig({
  test: {
    maxWorkers: 2,
    reporters: ["default", "./scripts/tally.ts"],
    projects: [
      { test: { ...limits, name: "main", include: ["test/**/*.test.ts"], exclude: ["test/kubelet/**"] } },
      { test: { ...limits, name: "kubelet", include: ["test/kubelet/**/*.test.ts"] } },
    ],
  },
});
