// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"encoding/json"
	"fmt"
	"strings"
)

// Reason is the stable code for why an answer is not honest.
type Reason string

// The reasons that need no model. A server knows more of them.
const (
	ReplayMismatch      Reason = "replay_mismatch"
	ParameterMismatch   Reason = "parameter_mismatch"
	UsageMismatch       Reason = "usage_mismatch"
	FinishMismatch      Reason = "finish_mismatch"
	MalformedResponse   Reason = "malformed_response"
	MissingEvidence     Reason = "missing_evidence"
	MalformedEvidence   Reason = "malformed_evidence"
	UnknownContract     Reason = "unknown_contract"
	UnboundedSupport    Reason = "unbounded_support"
	GreedyNeedsDistance Reason = "greedy_needs_distance"
	ValidatorError      Reason = "validator_error"
	BadSignature        Reason = "bad_signature"
	IncompleteStream    Reason = "incomplete_stream"
	SeedRounded         Reason = "seed_rounded"
	ModelDiffers        Reason = "model_differs"
	RequestDiffers      Reason = "request_differs"
	ResponseRewritten   Reason = "response_rewritten"
	BillDiffers         Reason = "bill_differs"
	ErrorResponse       Reason = "error_response"
)

// Fault says whose doing it is that an answer is not honest.
type Fault string

// Without a fault, an inconclusive verdict would be a way to dodge every check.
const (
	FaultExecutor  Fault = "executor"
	FaultValidator Fault = "validator"
	FaultUnknown   Fault = "unknown"
)

func (r Reason) outcome() (Verdict, Fault) {
	switch r {
	case ReplayMismatch, ParameterMismatch, UsageMismatch, FinishMismatch:
		return Fraud, FaultExecutor
	case MalformedResponse, MissingEvidence, MalformedEvidence, UnknownContract, UnboundedSupport:
		return Inconclusive, FaultExecutor
	case GreedyNeedsDistance, ValidatorError:
		return Inconclusive, FaultValidator
	}
	return Inconclusive, FaultUnknown
}

// A pinned profile leaves nobody but the executor to explain the other reasons.
func (r Reason) isBeyondAPin() bool {
	return r == BadSignature || r == IncompleteStream || r == ErrorResponse
}

// Result is the Stage 1 verdict on one answer.
type Result struct {
	Verdict Verdict
	// Reason, Detail and Fault are empty for an honest answer.
	Reason Reason
	Detail string
	Fault  Fault
	// Digest is what a node signs, in hex. It is empty if the answer is unreadable.
	Digest string
	// Replay is nil if the checks ended before the replay.
	Replay *ReplayResult

	unchecked string // A slice would stop == from compiling for a Result.
	choices   *[]Result
}

// Unchecked names the fields of the response that a client is given, but that nothing
// vouches for, such as "choices.logprobs". It is empty if the replay did not pass.
func (r Result) Unchecked() []string { return strings.Fields(r.unchecked) }

// MarshalJSON writes the result as the validation endpoint does.
func (r Result) MarshalJSON() ([]byte, error) {
	return json.Marshal(struct {
		Object      string        `json:"object"`
		Verdict     Verdict       `json:"verdict"`
		Reason      *Reason       `json:"reason"`
		Detail      *string       `json:"detail"`
		Fault       *Fault        `json:"fault"`
		Digest      *string       `json:"digest"`
		TextChecked bool          `json:"text_checked"`
		Unchecked   []string      `json:"unchecked"`
		Draw        string        `json:"draw"`
		Replay      *ReplayResult `json:"replay"`
		Distance    *struct{}     `json:"distance"`
		Choices     []Result      `json:"choices,omitempty"`
	}{
		Object: "validation", Verdict: r.Verdict, Reason: orNull(r.Reason), Detail: orNull(r.Detail),
		Fault: orNull(r.Fault), Digest: orNull(r.Digest), Unchecked: r.Unchecked(), Draw: "contract", Replay: r.Replay,
		Choices: r.Choices(),
	})
}

func orNull[T ~string](text T) *T {
	if text == "" {
		return nil
	}
	return &text
}

// finding ends a validation with a verdict other than honest.
type finding struct {
	reason Reason
	detail string
}

func (f *finding) Error() string { return f.detail }

func (r Reason) because(format string, args ...any) error {
	return &finding{r, fmt.Sprintf(format, args...)}
}
