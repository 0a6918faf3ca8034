// SPDX-License-Identifier: Apache-2.0
// Cuts the artifact's positions out of a validation body. Host only.
//
// Each `positions` array that PositionParser accepts whole gives way to NaN. That is
// one JSON value for another, so what is left is valid exactly when the body is.
// Python's `json` decodes it, and the scanner need only follow strings and brackets.
#pragma once

#include <string>
#include <vector>

#include "position_parser.h"

namespace exact_draw {

// Where one position is in the text, and how many entries it lists.
struct Located {
  int64_t begin, end, count;
};

struct ScannedBody {
  std::string envelope;
  std::vector<Located> positions;
  std::vector<int64_t> ends;  // for each array, the number of positions up to its end
};

// Returns the offset after the array at `at`, or 0 if it is declined.
inline size_t scan_positions(std::string_view text, size_t at, CpuTeam team,
                             std::vector<Located>& out) {
  const size_t size_before = out.size();
  PositionParser parser(text, at);
  Listing listing;
  for (bool more = parser.accept('['); more; more = parser.accept(',')) {
    const size_t begin = parser.at();
    if (!parser.read(team, listing)) break;
    out.push_back({int64_t(begin), int64_t(parser.at()), listing.count});
    if (parser.accept(']')) return parser.at();
  }
  out.resize(size_before);
  return 0;
}

// The containers on the way to response[i].choices[j].artifact.positions.
enum class Place {
  kOutside,
  kBody,
  kChunks,
  kResponse,
  kChoices,
  kChoice,
  kArtifact,
  kPositions,
  kElsewhere
};

// In valid JSON, the last string before a member's bracket is its name.
inline Place enter(Place parent, std::string_view name, char bracket) {
  const auto expect = [&](char wanted, Place child) {
    return bracket == wanted ? child : Place::kElsewhere;
  };
  if (parent == Place::kOutside) return expect('{', Place::kBody);
  if (parent == Place::kBody && name == "response")
    return bracket == '[' ? Place::kChunks : Place::kResponse;
  if (parent == Place::kChunks) return expect('{', Place::kResponse);
  if (parent == Place::kResponse && name == "choices")
    return expect('[', Place::kChoices);
  if (parent == Place::kChoices) return expect('{', Place::kChoice);
  if (parent == Place::kChoice && name == "artifact")
    return expect('{', Place::kArtifact);
  if (parent == Place::kArtifact && name == "positions")
    return expect('[', Place::kPositions);
  return Place::kElsewhere;
}

// Finds nothing in a body that has a NaN of its own.
inline ScannedBody scan_body(std::string_view text) {
  const CpuTeam team;
  ScannedBody body;
  std::vector<Place> path{Place::kOutside};
  std::string_view name;
  size_t copied = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') {
      const size_t begin = ++at;
      while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
      name = text.substr(begin, at - begin);
    } else if (c == '{' || c == '[') {
      const Place place = enter(path.back(), name, c);
      size_t end = 0;
      if (place == Place::kPositions)
        end = scan_positions(text, at, team, body.positions);
      if (end == 0) {
        path.push_back(place);
        continue;
      }
      body.envelope.append(text, copied, at - copied).append("NaN");
      body.ends.push_back(int64_t(body.positions.size()));
      copied = end, at = end - 1;
    } else if (c == '}' || c == ']') {
      path.pop_back();
      if (path.empty()) return {};
    } else if (c == 'N') {
      return {};
    }
  }
  if (copied > 0) body.envelope.append(text, copied);
  return body;
}

}  // namespace exact_draw
