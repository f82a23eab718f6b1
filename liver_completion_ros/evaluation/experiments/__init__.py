"""The paper's two experiments, and what each part of our method is worth."""
