# The published 98% of the paper's corpus: 3.5 million conversations. One subset of Tulu 3 is non-commercial.
path:
  - dyyyyyyyy/ScaleQuest-Math
  - { path: HuggingFaceTB/smoltalk, name: all }
  - allenai/tulu-3-sft-mixture
  - { path: OpenCoder-LLM/opc-sft-stage2, name: educational_instruct }
  - { path: OpenCoder-LLM/opc-sft-stage2, name: evol_instruct }
  - { path: OpenCoder-LLM/opc-sft-stage2, name: mceval_instruct }
  - { path: OpenCoder-LLM/opc-sft-stage2, name: package_instruct }
  - { path: allenai/SciRIFF, name: "4096" }
  - { path: LipengCS/Table-GPT, name: All }
